package source

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// The apiserver sends a bookmark 2 s before a watch's timeout, so a short watch soon shows how far it is.
	firstBackfillSeconds = 3
	remoteWatchSeconds   = 600
	// A watch that moves without getting anywhere pauses for up to this long.
	longestPause = 5 * time.Second
)

// relay is one client's watch. It is served in legs, each by one view or by the apiserver, and the client sees no seam.
type relay struct {
	*Router
	// read has the version that the present leg begins at.
	read Read
	// claimed is the version that the client named.
	claimed uint64
	// begun says that some leg has worked. From then on, an outage does not end the watch.
	begun bool
}

// Watch implements Source.
func (r *Router) Watch(ctx context.Context, read *Read) (*Answer, error) {
	return r.againIfCut(func() (*Answer, error) { return r.watch(ctx, read) })
}

func (r *Router) watch(ctx context.Context, read *Read) (*Answer, error) {
	w := &relay{Router: r, read: *read}
	var expired error
	if !read.Initial && read.Version != 0 {
		w.claimed = read.Version
		w.read.Version, expired = r.Local.catchUps.resume(read, read.Version)
	}
	began := time.Now()
	leg, err := r.Local.Watch(ctx, &w.read)
	if err == nil && read.Initial && r.doubts(leg, began) {
		if theirs := w.checkState(ctx, leg); theirs != nil {
			leg.Close()
			return theirs, nil
		}
	}
	unserved, isUnserved := errors.AsType[*Unserved](err)
	switch {
	case isUnserved && unserved.Resource != nil && expired != nil:
		leg = &Answer{Resource: unserved.Resource}
	case isUnserved && unserved.Resource != nil && apierrors.IsTimeout(unserved.Otherwise) && !r.Uplink.Online():
		// The apiserver tells of a version that it has not reached inside the stream.
		return &Answer{Resource: unserved.Resource, Events: failing(unserved.Otherwise)}, nil
	case isUnserved && unserved.Resource != nil && w.claimed != 0 && read.Form != Table && r.Uplink.Online():
		leg = &Answer{Resource: unserved.Resource}
	case isUnserved && expired != nil:
		return nil, expired
	case isUnserved:
		return r.forward(ctx, read, Source.Watch, unserved)
	case err != nil:
		return nil, err
	}
	answer := &Answer{Resource: leg.Resource, Age: leg.Age, close: leg.Close}
	switch {
	case expired != nil:
		answer.Events = failing(expired)
	case read.Form == Table:
		answer.Events = func(ctx context.Context, to Sink) error { return w.tables(ctx, to, leg) }
	default:
		answer.Events = func(ctx context.Context, to Sink) error { return w.run(ctx, to, leg) }
	}
	return answer, nil
}

func (w *relay) run(ctx context.Context, to Sink, leg *Answer) error {
	for pause := time.Duration(0); ; {
		began := time.Now()
		err := w.serve(ctx, to, leg)
		next, goesOn := errors.AsType[*moved](err)
		if !goesOn {
			return err
		}
		if err := to.Flush(); err != nil {
			return err
		}
		if next.version != w.read.Version || time.Since(began) > longestPause {
			pause = 0
		}
		if next.upstream && !w.Uplink.Online() {
			return snapshot.ErrExpired
		}
		w.read.Version, w.read.Initial, w.begun = next.version, false, true
		w.read.held = w.read.held || leg.Events != nil
		w.pause(ctx, max(pause, next.wait))
		pause = min(max(2*pause, 100*time.Millisecond), longestPause)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if next.upstream {
			leg = &Answer{}
		} else if leg, err = w.nextLeg(ctx); err != nil {
			return err
		}
	}
}

func (w *relay) serve(ctx context.Context, to Sink, leg *Answer) error {
	defer leg.Close()
	switch {
	case leg.Events != nil && w.diverts(leg):
		return w.divert(ctx, to, leg)
	case leg.Events != nil:
		return leg.Events(ctx, to)
	}
	return w.fromUpstream(ctx, to, leg.covers)
}

// pause ends early when the link changes.
func (w *relay) pause(ctx context.Context, d time.Duration) {
	_, changed := w.Uplink.State()
	select {
	case <-time.After(d):
	case <-changed:
	case <-ctx.Done():
	}
}

// nextLeg returns an answer without Events if the apiserver must serve it.
func (w *relay) nextLeg(ctx context.Context) (*Answer, error) {
	leg, err := w.Local.Watch(ctx, &w.read)
	switch {
	case err == nil:
		return leg, nil
	case protocol.NotFound.Is(err) || protocol.GrantRefused.Is(err):
		return nil, snapshot.ErrExpired
	case protocol.CloudForbidden.Is(err):
		return nil, err
	}
	return &Answer{}, nil
}

// fromUpstream passes the apiserver's events on until a view covers their version or, without one, for a while.
func (w *relay) fromUpstream(ctx context.Context, to Sink, covers func(uint64) bool) error {
	at, seconds := w.read.Version, remoteWatchSeconds
	if covers != nil {
		seconds = firstBackfillSeconds
	}
	var clientErr error
	for {
		began := time.Now()
		err := w.Upstream.events(ctx, &w.read, at, seconds, func(e remoteEvent) error {
			w.begun = true
			if covers != nil && e.version > at && covers(at) {
				return &moved{version: at}
			}
			// A client could come back from a bookmark that the view never reaches exactly.
			if e.kind != watch.Bookmark || covers == nil {
				clientErr = w.pass(to, at, e)
			}
			if clientErr != nil {
				return clientErr
			}
			at = max(at, e.version)
			// More deletions of Events may share this version.
			if covers != nil && covers(at) && (e.kind != watch.Deleted || w.read.Scope.GVR().Resource != "events") {
				return &moved{version: at}
			}
			return nil
		})
		_, final := errors.AsType[*apierrors.StatusError](err)
		switch _, goesOn := errors.AsType[*moved](err); {
		case ctx.Err() != nil:
			return ctx.Err()
		case goesOn || clientErr != nil || apierrors.IsResourceExpired(err) || apierrors.IsGone(err):
			return err
		case err == nil && (covers == nil || covers(at) || time.Since(began) < time.Second):
			return &moved{version: at}
		case err == nil:
			w.begun, seconds = true, min(2*seconds, remoteWatchSeconds)
		case final && !apierrors.IsServiceUnavailable(err) && !apierrors.IsTooManyRequests(err) || !w.begun && covers != nil:
			return fmt.Errorf("%w, and the apiserver cannot be asked: %s", snapshot.ErrExpired, err.Error())
		case errors.Is(err, uplink.ErrOffline) && w.Uplink.AwaitOnline(ctx) != nil:
			return ctx.Err()
		default:
			seconds, _ := apierrors.SuggestsClientDelay(err)
			return &moved{version: at, wait: min(time.Duration(seconds)*time.Second, remoteWatchSeconds*time.Second)}
		}
	}
}

func (w *relay) pass(to Sink, at uint64, e remoteEvent) (err error) {
	// The client's version may have turned out to lie inside a catch-up since it was looked at.
	if at == w.claimed {
		if _, err := w.Local.catchUps.resume(&w.read, at); err != nil {
			return err
		}
	}
	switch {
	case e.kind == watch.Bookmark && !w.read.Bookmarks:
		return nil
	case w.read.Form == Table:
		err = to.Send(Event{Type: e.kind, Table: e.object})
	default:
		err = to.Send(Event{Type: e.kind, Item: ItemOf(e.object), Version: e.version})
	}
	if err != nil {
		return err
	}
	return to.Flush()
}
