package authz

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const holdRetry = 5 * time.Second

// hold keeps a right under the cloud's watch, on every connection. The caller is editing the rights.
func (a *Authorizer) hold(r *right) {
	if r.release != nil {
		return
	}
	var ctx context.Context
	ctx, r.release = context.WithCancel(a.holding.Context())
	a.holding.Go(func() {
		for a.options.Contact.Await(ctx) == nil {
			verdict, err := a.awaitChange(ctx, r)
			switch {
			case err == nil && len(verdict.Verbs) > 0:
				a.revise(r, verdict.Verbs)
				return
			case err == nil || protocol.EndsGrant(err):
				a.end(r, err)
				return
			case !errors.Is(err, uplink.ErrOffline):
				select {
				case <-time.After(holdRetry):
				case <-ctx.Done():
				}
			}
		}
	})
}

func (a *Authorizer) awaitChange(ctx context.Context, r *right) (*protocol.Verdict, error) {
	hold := &protocol.Hold{Grant: r.Grant, Verbs: r.Verbs}
	if r.Narrowed {
		hold.Scope = &r.Scope
	}
	stream, err := a.options.Uplink.Open(ctx, hold)
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	return uplink.Expect[*protocol.Verdict](ctx, stream)
}

// revise gives a right the verbs that the cloud has found.
func (a *Authorizer) revise(r *right, verbs []string) {
	a.rights.edit(func(ch *change) {
		if !ch.has(r) {
			return
		}
		// Without a list, the views inside the scope may be nobody's any more.
		if r.allows("list") && !slices.Contains(verbs, "list") {
			ch.revoke(r)
		}
		ch.put(r.with(r.selector, verbs))
	})
}

func (a *Authorizer) end(r *right, refusal error) {
	// The credential ends first, so that its caller cannot go on with a sibling's rights offline.
	if protocol.CallerGone.Is(refusal) {
		a.options.Gone(r.Identity)
	}
	klog.InfoS("A caller has lost a right", "scope", r.selector.String(), "cause", refusal)
	a.rights.edit(func(ch *change) {
		switch {
		case !ch.has(r):
		case protocol.ForeignGrant.Is(refusal):
			// After the CA was replaced, callers are reviewed anew, and their views wait for that.
			ch.drop(r)
		default:
			ch.revoke(r)
		}
	})
	if a.options.Ended != nil {
		a.options.Ended()
	}
}

// narrowInherited turns each of the first release's wide rights without a list into exact ones,
// for the views that it has served. The cloud then checks each, and so its caller need not read again.
func (a *Authorizer) narrowInherited(ch *change) {
	for _, r := range slices.Collect(ch.all()) {
		if !r.rule().Inherited {
			continue
		}
		ch.drop(r)
		for _, stored := range append(slices.Clone(a.options.StoredViews), r.Scope) {
			scope, err := selector.Parse(stored)
			if err != nil || !r.rule().Encloses(scope) || ch.find(r.Identity, stored) != nil {
				continue
			}
			if verbs := r.verbsIn(scope); len(verbs) > 0 {
				ch.put(r.with(scope, verbs))
			}
		}
	}
}
