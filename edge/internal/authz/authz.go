// Package authz turns a principal and a read into a permit. It stores the rights
// that the apiserver has given, and keeps each under the cloud's watch.
package authz

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// renewAfter is well within the day by which a grant outlives its token.
const renewAfter = 8 * time.Hour

// Permit allows one read.
type Permit struct {
	// Only, if not nil, confines a get to an object that lies in one of these scopes.
	Only []*selector.Selector
	// Lost is closed when the right behind the permit ends.
	Lost <-chan struct{}
}

// Options are an authorizer's parts.
type Options struct {
	Store   *store.Store
	Uplink  *uplink.Uplink
	Contact *contact.Tracker
	// StoredViews are the scopes of the views that the node started with.
	StoredViews []protocol.Scope
	// Gone hears that an identity's pod, service account or token Secret was deleted.
	Gone func(identity string)
	// Essential, if not nil, returns the identities without which the node cannot boot. It must not call the authorizer.
	Essential func() []string
	// Ended, if not nil, hears that the cloud has ended a right. It must not block.
	Ended func()
}

// Authorizer holds the callers' rights.
type Authorizer struct {
	// Fixed.
	options Options
	rights  *rights
	holding *serve.Background
}

// New loads what the node knew. It skips what it cannot read, which costs a caller one review.
func New(options Options) *Authorizer {
	a := &Authorizer{options: options, holding: serve.NewBackground()}
	a.rights = newRights(options.Store, a.hold, options.Essential)
	for _, text := range options.Store.Entries(store.Rights) {
		r := &right{lost: make(chan struct{})}
		err := json.Unmarshal(text, r)
		if err == nil {
			r.selector, err = selector.Parse(r.Scope)
		}
		if err != nil {
			klog.ErrorS(err, "Skipping a stored right")
			continue
		}
		a.rights.add(r)
	}
	return a
}

// Run keeps the rights under the cloud's watch until ctx ends.
func (a *Authorizer) Run(ctx context.Context) error {
	if a.options.Contact.Await(ctx) == nil {
		a.rights.edit(func(ch *change) {
			a.narrowInherited(ch)
			for r := range ch.all() {
				a.hold(r)
			}
		})
	}
	<-ctx.Done()
	a.holding.Stop()
	return nil
}

// Known allows what the apiserver has allowed before and the cloud has not taken back, or returns nil.
func (a *Authorizer) Known(p *authn.Principal, verb string, scope *selector.Selector) *Permit {
	return a.rights.permit(p.Identities, func(r *right) bool { return r.answers(verb, scope) })
}

// Offline applies the offline rules, and returns nil if they refuse.
func (a *Authorizer) Offline(p *authn.Principal, verb string, scope *selector.Selector) *Permit {
	permit := a.rights.permit(p.Identities, func(r *right) bool { return r.rule().Allows(verb, scope) })
	if permit != nil || verb != "get" {
		return permit
	}
	only := a.rights.scopes(p.Identities, func(r *right) bool { return r.rule().MayShow(scope) })
	if only == nil {
		return nil
	}
	return &Permit{Only: only}
}

// Rights returns all that the offline rules go by.
func (a *Authorizer) Rights(p *authn.Principal) (all []offline.Right) {
	a.rights.each(p.Identities, func(r *right) { all = append(all, r.rule()) })
	return all
}

// Learn stores the cloud's "yes" to a read. It returns nil if that is no answer to the read.
func (a *Authorizer) Learn(p *authn.Principal, verb string, scope *selector.Selector, verdict *protocol.Verdict) *Permit {
	r := &right{Identity: p.Identities[0], Scope: verdict.Scope, Verbs: verdict.Verbs, Grant: verdict.Grant, Given: time.Now().Unix(), Exact: true}
	var err error
	if r.selector, err = selector.Parse(r.Scope); err != nil || !r.rule().Encloses(scope) {
		return nil
	}
	// The first release's cloud gives a wider scope even where the caller may not list it. Its successor checks the part.
	if !r.answers(verb, scope) {
		r = r.with(scope, r.verbsIn(scope))
	}
	if !r.allows(verb) {
		return nil
	}
	a.rights.edit(func(ch *change) {
		// A verdict lacks a verb that an authorizer could not answer for. Only a Hold's answer takes one away.
		if old := ch.find(r.Identity, r.Scope); old != nil && !old.rule().Inherited {
			r.Verbs = slices.Compact(slices.Sorted(slices.Values(slices.Concat(r.Verbs, old.Verbs))))
		}
		ch.put(r)
	})
	return a.Known(p, verb, scope)
}

// Renewal is a read whose review replaces an ageing grant.
type Renewal struct {
	Verb  string
	Scope *selector.Selector
}

// Renewals returns, once each, the reviews that a principal's credential should be used for while it is at hand.
func (a *Authorizer) Renewals(p *authn.Principal) (due []Renewal) {
	a.rights.each(p.Identities, func(r *right) {
		if time.Since(time.Unix(r.Given, 0)).Abs() > renewAfter && time.Since(r.renewedAt) > renewAfter {
			r.renewedAt = time.Now()
			due = append(due, Renewal{r.Verbs[len(r.Verbs)-1], r.selector})
		}
	})
	return due
}

// Carries says whether one of some identities has a right on which a view of the scope can be held.
func (a *Authorizer) Carries(identities []string, scope *selector.Selector) bool {
	return a.rights.scopes(identities, func(r *right) bool { return r.carries(scope) }) != nil
}

// HoldsRight says whether an identity has any right.
func (a *Authorizer) HoldsRight(identity string) bool { return a.rights.count(identity) > 0 }

// Orphaned takes away the rights of an identity that has no credential left.
func (a *Authorizer) Orphaned(identity string) {
	a.rights.edit(func(ch *change) {
		for _, r := range slices.Clone(ch.byIdentity[identity]) {
			ch.revoke(r)
		}
	})
}
