package authz

import (
	"context"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// right is what one identity may do in one scope. What is stored of it never changes.
type right struct {
	Identity string         `json:"identity"`
	Scope    protocol.Scope `json:"scope"`
	Verbs    []string       `json:"verbs"`
	Grant    []byte         `json:"grant"`
	// Given is when the grant came, in Unix seconds.
	Given int64 `json:"given"`
	// Exact is missing from the rights of the first release, which took any wider "yes" for an answer.
	Exact bool `json:"exact,omitempty"`
	// Narrowed says that the grant is for a wider scope than the right.
	Narrowed bool `json:"narrowed,omitempty"`

	selector *selector.Selector
	// lost is closed when the right ends. A successor with no fewer verbs inherits it.
	lost              chan struct{}
	release           context.CancelFunc
	usedAt, renewedAt time.Time
	// unansweredAt is when the cloud last could not say whether the grant holds.
	unansweredAt time.Time
}

func (r *right) key() string { return r.Identity + " " + r.selector.String() }

func (r *right) allows(verb string) bool { return slices.Contains(r.Verbs, verb) }

func (r *right) rule() offline.Right {
	return offline.Right{Scope: r.selector, Verbs: r.Verbs, Inherited: !r.Exact && !r.allows("list")}
}

// answers says whether the right stands for the apiserver's word on a read. It answers a narrower
// question only for a caller who may list the whole scope, and so could read all of it anyway.
func (r *right) answers(verb string, scope *selector.Selector) bool {
	return r.allows(verb) && (r.Scope == scope.Scope() || r.allows("list") && r.rule().Encloses(scope))
}

// carries says whether the cloud would let a view be held on the right's grant.
func (r *right) carries(view *selector.Selector) bool {
	rule := r.rule()
	return view.ReadableWith(r.Verbs) && (r.Scope == view.Scope() || (rule.Lists() || rule.Inherited) && r.selector.Contains(view))
}

// verbsIn leaves out get where a scope is not that of a get.
func (r *right) verbsIn(scope *selector.Selector) []string {
	named := scope.Exact(selector.NameField) != "" && scope.Scope() == scope.Unfiltered().Scope()
	return slices.DeleteFunc(slices.Clone(r.Verbs), func(verb string) bool { return verb == "get" && !named })
}

// with returns a right on the same grant.
func (r *right) with(scope *selector.Selector, verbs []string) *right {
	return &right{
		Identity: r.Identity, Scope: scope.Scope(), Verbs: verbs, Grant: r.Grant, Given: r.Given,
		Exact: true, Narrowed: r.Narrowed || scope.Scope() != r.Scope, selector: scope,
	}
}
