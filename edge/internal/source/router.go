package source

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// tableWait is how long the apiserver gets to begin a table before the node renders it.
const tableWait = 3 * time.Second

// Router is the Source that the metaserver asks. It has the node answer what it can answer exactly,
// cheaply and within its budgets, and forwards the rest.
type Router struct {
	Local    *Local
	Upstream *Upstream
	Views    *catalog.Catalog
	Uplink   *uplink.Uplink
	// ConsistentReads has a read without a version confirmed by the apiserver while the link is up.
	ConsistentReads bool
}

// verb is one of Source's methods.
type verb func(Source, context.Context, *Read) (*Answer, error)

// Get implements Source.
func (r *Router) Get(ctx context.Context, read *Read) (*Answer, error) {
	return r.state(ctx, read, Source.Get)
}

// List implements Source.
func (r *Router) List(ctx context.Context, read *Read) (*Answer, error) {
	return r.state(ctx, read, Source.List)
}

func (r *Router) state(ctx context.Context, read *Read, ask verb) (*Answer, error) {
	online := r.Uplink.Online() && read.Only == nil
	switch {
	case online && read.Form == Table:
		// The apiserver's printers alone know every column.
		return r.preferUpstream(ctx, read, ask, tableWait)
	case online && r.ConsistentReads && read.Latest:
		return r.consistent(ctx, read, ask)
	}
	return r.preferNode(ctx, read, ask)
}

func (r *Router) preferNode(ctx context.Context, read *Read, ask verb) (*Answer, error) {
	return r.againIfCut(func() (*Answer, error) {
		began := time.Now()
		answer, err := ask(r.Local, ctx, read)
		if unserved, ok := errors.AsType[*Unserved](err); ok {
			return r.forward(ctx, read, ask, unserved)
		}
		if err == nil && r.doubts(answer, began) && !read.Exact && read.Only == nil {
			return r.check(ctx, read, ask, answer)
		}
		return answer, err
	})
}

// againIfCut gives a read that failed as the link did a second try. The node may have an older
// state, which was not good enough while there was a link, or hope of one.
func (r *Router) againIfCut(try func() (*Answer, error)) (*Answer, error) {
	wasOnline := r.Uplink.OnlineOrStarting()
	answer, err := try()
	if err != nil && wasOnline && !r.Uplink.OnlineOrStarting() {
		return try()
	}
	return answer, err
}

func (r *Router) forward(ctx context.Context, read *Read, ask verb, why *Unserved) (*Answer, error) {
	if r.Uplink.Online() {
		r.Views.Forwarding(read.Scope)
	}
	answer, err := ask(r.Upstream, ctx, read)
	if err == nil && why.outruns {
		err = r.noteAnswered(ctx, read, answer)
	}
	switch {
	case err == nil:
		return answer, nil
	case errors.Is(err, ErrBusy):
		return nil, err
	}
	return nil, why.Otherwise
}

// preferUpstream opens the view all the same, so that it is there in an outage.
func (r *Router) preferUpstream(ctx context.Context, read *Read, ask verb, patience time.Duration) (*Answer, error) {
	own, err := r.preferNode(ctx, read, ask)
	if err != nil || own.Response != nil {
		return own, err
	}
	theirs, err := answerOf(r.Upstream.Try(ctx, read.Request, patience))
	own.Close()
	if err != nil {
		// That answer has aged meanwhile.
		return r.preferNode(ctx, read, ask)
	}
	return theirs, nil
}

// consistent answers from a view that has the apiserver's present state. That costs the link
// little, and unlike a forwarded answer it is not newer than what the node has in an outage.
func (r *Router) consistent(ctx context.Context, read *Read, ask verb) (*Answer, error) {
	confirmed, err := r.Views.Confirm(ctx, read.Scope)
	if protocol.Unsupported.Is(err) {
		// An older cloud cannot confirm.
		return r.preferUpstream(ctx, read, ask, viewWait)
	}
	if err != nil {
		return r.unconfirmed(ctx, read, ask)
	}
	strict := *read
	strict.atLeast = confirmed.Version
	answer, err := ask(r.Local, ctx, &strict)
	if err == nil {
		answer.Confirmed, answer.Age.Stale = true, false
		return answer, nil
	}
	if _, unserved := errors.AsType[*Unserved](err); !unserved && !errors.Is(err, uplink.ErrOffline) {
		return nil, err
	}
	return r.forwardConsistent(ctx, read, ask)
}

// unconfirmed is for a cloud that cannot ask. If it cannot follow the resource either, the caller's own question confirms the view.
func (r *Router) unconfirmed(ctx context.Context, read *Read, ask verb) (*Answer, error) {
	answer, err := r.preferNode(ctx, read, ask)
	if err == nil && (answer.Confirmed || answer.Response != nil) {
		return answer, nil
	}
	if err == nil {
		answer.Close()
	}
	return r.forwardConsistent(ctx, read, ask)
}

func (r *Router) forwardConsistent(ctx context.Context, read *Read, ask verb) (*Answer, error) {
	answer, err := answerOf(r.Upstream.Try(ctx, read.Request, viewWait))
	if err == nil {
		err = r.noteAnswered(ctx, read, answer)
	}
	if err != nil {
		return r.preferNode(ctx, read, ask)
	}
	return answer, nil
}

// noteAnswered keeps the node from going back behind an answer of the apiserver's. If it fails, it has closed that answer.
func (r *Router) noteAnswered(ctx context.Context, read *Read, answer *Answer) error {
	confirmed, err := r.Views.Confirm(ctx, read.Scope)
	switch {
	case err == nil:
		r.Views.Answered(read.Scope, confirmed.Version)
	case r.Uplink.Online() && ctx.Err() == nil:
		r.Views.Answered(read.Scope, 0)
	default:
		answer.Close()
		return err
	}
	return nil
}
