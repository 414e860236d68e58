package gate

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/pkg/selector"
)

// confirmRetry follows a review of a watch that had no answer.
const confirmRetry = 5 * time.Second

// Pass allows one read.
type Pass struct {
	User string
	// Only, if not nil, confines a get to an object that lies in one of these scopes.
	Only []*selector.Selector
	// Lasts is a watch's context, which also ends with the credential or the right behind it.
	Lasts context.Context

	gate *Gate
	// confirmed is closed once the pass rests on the apiserver's word.
	confirmed chan struct{}
}

// Await returns when a watch may send. One that the offline rules let in gets nothing
// from the end of the outage until the apiserver has accepted it.
func (p *Pass) Await(ctx context.Context) error {
	for {
		select {
		case <-p.confirmed:
			return nil
		default:
		}
		_, changed := p.gate.uplink.State()
		if p.gate.contact.IsLost() {
			return nil
		}
		select {
		case <-p.confirmed:
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (p *Pass) attend(ctx context.Context, q question, admitted *admission) {
	ctx, end := context.WithCancel(ctx)
	p.Lasts, p.confirmed = ctx, make(chan struct{})
	go func() {
		defer end()
		if admitted.provisional {
			admitted = p.gate.confirm(ctx, q)
		}
		if admitted == nil {
			return
		}
		close(p.confirmed)
		p.gate.authn.Watching(ctx, cmp.Or(admitted.exchanged, q.credential))
		select {
		case <-admitted.principal.Revoked:
		case <-admitted.permit.Lost:
		case <-ctx.Done():
		}
	}()
}

// confirm has a watch reviewed as soon as that can be done. It returns nil if the watch must end, or has.
func (g *Gate) confirm(ctx context.Context, q question) *admission {
	for g.contact.Await(ctx) == nil {
		admitted, err := g.ask(ctx, q)
		if _, denied := errors.AsType[*Denied](err); denied || err == nil {
			return admitted
		}
		if !g.contact.IsLost() {
			select {
			case <-time.After(confirmRetry):
			case <-ctx.Done():
			}
		}
	}
	return nil
}
