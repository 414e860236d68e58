package access

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// holder is a stream that depends on a grant.
type holder struct {
	stream *exchange.Stream
	claims *claims
	// hear gets what the user may do, on each change. Its error ends the stream.
	hear func(verbs []string) error
}

// Admit lets a stream's node hold a scope on a grant, for as long as that holds.
func (r *Reviewer) Admit(s *exchange.Stream, grant []byte, scope *selector.Selector) error {
	c, granted, err := r.verify(s.Node, grant)
	if err == nil {
		err = r.admit(s, &c, granted, scope)
	}
	if protocol.EndsGrant(err) {
		klog.InfoS("Refused a view", "node", s.Node, "user", c.Caller.User.Name, "scope", scope.String(), "reason", err.Error())
	}
	return err
}

func (r *Reviewer) admit(s *exchange.Stream, c *claims, granted, scope *selector.Selector) error {
	refusal := protocol.GrantRefused.Because(fmt.Sprintf("user %q may not read %s", c.Caller.User.Name, scope))
	if !granted.Contains(scope) {
		return refusal
	}
	if err := r.bind(s, c); err != nil {
		return err
	}
	holdOn := func(where *selector.Selector, enough func([]string) bool) error {
		return r.rights.hold(where, enough, &holder{stream: s, claims: c, hear: func(verbs []string) error {
			if !enough(verbs) {
				return refusal
			}
			return nil
		}})
	}
	if granted.Scope() != scope.Scope() {
		err := holdOn(granted, func(verbs []string) bool { return slices.Contains(verbs, "list") })
		if !protocol.GrantRefused.Is(err) {
			return err
		}
	}
	return holdOn(scope, scope.ReadableWith)
}

// Hold tells a node when the verbs behind a grant change, or it ends.
func (r *Reviewer) Hold(s *exchange.Stream, request *protocol.Hold) error {
	c, scope, err := r.verify(s.Node, request.Grant)
	if err != nil {
		return err
	}
	if request.Scope != nil {
		part, err := selector.Parse(*request.Scope)
		if err != nil || !scope.Contains(part) {
			return protocol.GrantRefused.Because("the grant is not for this scope")
		}
		scope = part
	}
	// Format 1 stored such rights. The node asks again for each name, and keeps its views meanwhile.
	if nameless(scope) && slices.Contains(request.Verbs, "get") && !slices.Contains(request.Verbs, "list") {
		return protocol.ForeignGrant.Because("a right to get is given by name")
	}
	if err := r.bind(s, &c); err != nil {
		return err
	}
	allStill := func(verbs []string) bool { return sets.New(verbs...).HasAll(request.Verbs...) }
	return r.rights.hold(scope, allStill, &holder{stream: s, claims: &c, hear: func(verbs []string) error {
		if len(verbs) == 0 {
			return protocol.GrantRefused.Because(fmt.Sprintf("user %q may no longer read %s", c.Caller.User.Name, scope))
		}
		if !slices.Equal(verbs, request.Verbs) {
			s.Send(&protocol.Verdict{Verbs: verbs})
		}
		return nil
	}})
}

// bind makes a stream end with the credential that its grant was given for.
func (r *Reviewer) bind(s *exchange.Stream, c *claims) error {
	if err := r.bindings.bind(s, bindingsOf(s.Node, c.Caller)); err != nil {
		return err
	}
	if r.expired(s.Node, c) {
		return errGrantExpired
	}
	return nil
}

func (r *Reviewer) endExpired(context.Context) {
	for _, h := range r.rights.allHolders() {
		if r.expired(h.stream.Node, h.claims) {
			endGrant(h.stream, errGrantExpired)
		}
	}
}

func endGrant(s *exchange.Stream, why error) {
	klog.V(1).InfoS("A grant has ended", "node", s.Node, "reason", why.Error())
	s.Refuse(why)
}
