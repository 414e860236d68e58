package source

import (
	"context"
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// diverts says whether a watch should get its events from the apiserver, and not wait on its view.
func (w *relay) diverts(leg *Answer) bool {
	link, _ := w.Uplink.State()
	unsynced := leg.unsynced()
	return unsynced != nil && !unsynced.Brief && link.Reaches()
}

// divert keeps the view awake, and goes back to it when the cloud follows it again.
func (w *relay) divert(ctx context.Context, to Sink, leg *Answer) error {
	version, err := leg.state(to)
	if err == nil {
		err = to.Flush()
	}
	if err != nil {
		return err
	}
	w.read.Version, w.read.Initial, w.begun = version, false, true
	client := &outrunning{Sink: to, relay: w}
	err = w.outrun(ctx, client, leg)
	// The view may jump over a bookmark's version, and the apiserver may forget it.
	if next, goesOn := errors.AsType[*moved](err); goesOn && !client.ahead {
		next.version = version
		w.read.Version = version
	}
	return err
}

func (w *relay) outrun(ctx context.Context, client *outrunning, leg *Answer) error {
	followed := func(uint64) bool { return leg.unsynced() == nil }
	err := w.fromUpstream(ctx, client, followed)
	if !apierrors.IsResourceExpired(err) || client.ahead {
		return err
	}
	// The client would list again, and get the same version from the view.
	present, same := w.unchangedSince(ctx, w.read.Version)
	if !same {
		return err
	}
	w.read.Version = present
	return w.fromUpstream(ctx, client, followed)
}

// unchangedSince says whether the view is at a version, and has the objects that the apiserver has at present.
func (w *relay) unchangedSince(ctx context.Context, version uint64) (present uint64, same bool) {
	list := Read{Scope: w.read.Scope, Form: w.read.Form, Caller: w.read.Caller, Request: w.read.Request}
	own, err := w.Local.List(ctx, &list)
	if err != nil {
		return 0, false
	}
	defer own.Close()
	if own.Objects.Version != version {
		return 0, false
	}
	found, err := w.Upstream.compare(ctx, &list, own.Objects)
	return found.version, err == nil && found.same && found.version > version
}

// outrunning is the client of a diverted watch. Once it has had a change, the view must not answer with the state before.
type outrunning struct {
	Sink
	relay *relay
	ahead bool
}

// Send implements Sink.
func (o *outrunning) Send(e Event) error {
	o.ahead = true
	o.relay.Views.Answered(o.relay.read.Scope, e.Version)
	return o.Sink.Send(e)
}
