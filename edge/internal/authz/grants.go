package authz

import (
	"bytes"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/pkg/selector"
)

// Grants are the rights as the views see them: as what they can be held on.
type Grants struct{ authorizer *Authorizer }

// Grants returns them.
func (a *Authorizer) Grants() Grants { return Grants{a} }

// For returns a grant on which a view of the scope can be held, or nil.
func (g Grants) For(scope *selector.Selector) []byte {
	if found := g.authorizer.rights.matching(func(r *right) bool { return r.carries(scope) }); len(found) > 0 {
		return found[0].Grant
	}
	return nil
}

// Refused ends the rights on whose grant the cloud would not give a view.
func (g Grants) Refused(grant []byte, scope *selector.Selector, refusal error) {
	for _, r := range g.authorizer.rights.matching(func(r *right) bool { return bytes.Equal(r.Grant, grant) && r.carries(scope) }) {
		// An inherited right is about to be narrowed, and its other parts may hold.
		if !r.rule().Inherited {
			g.authorizer.end(r, refusal)
		}
	}
}

// Unanswered makes For prefer other grants, so that one caller's failing authorizer holds up no view that others read.
func (g Grants) Unanswered(grant []byte) { g.authorizer.rights.noteUnanswered(grant) }

// Touches says whether anybody may read any part of the scope.
func (g Grants) Touches(scope *selector.Selector) bool {
	return len(g.authorizer.rights.matching(func(r *right) bool { return r.selector.Overlaps(scope) })) > 0
}

// Shrunk signals that Revoked has something to tell.
func (g Grants) Shrunk() <-chan struct{} { return g.authorizer.rights.shrunk }

// Revoked returns the resources to which rights were taken away since the last call.
func (g Grants) Revoked() sets.Set[schema.GroupVersionResource] {
	return g.authorizer.rights.takeRevoked()
}
