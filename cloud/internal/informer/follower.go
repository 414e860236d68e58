package informer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A wait that the apiserver asks for is a pause once no watch has run for pauseAfter.
	pauseAfter = 2 * time.Second
	// After maxFailures watches in a row that broke or ended at once, the history ends. Each is followed by a longer failurePause.
	maxFailures, failurePause = 4, 100 * time.Millisecond
)

// ErrStuck is why a history is paused whose watches neither bring an end nor fail.
var ErrStuck = errors.New("the watch did not end at its timeout")

var errClosed = errors.New("the apiserver closed the watch")

func interrupted(cause string) error {
	return protocol.Interrupted.Because("the cloud's watch broke: " + cause)
}

// follower lists a resource, and then goes from one short watch to the next.
type follower struct {
	*Informer
	origin origin

	// version is how far the history is. changed has the keys of the events at that version, and deleted says that the last was a deletion.
	version uint64
	changed sets.Set[string]
	deleted bool

	// synced is the step that waits for the first watch to be answered.
	synced *Step
	// currentAt is that of the last Current, and watchedAt when the last watch that had worked ended.
	currentAt, watchedAt time.Time
	// hurry has the next watch be a short one.
	hurry    bool
	failures int
}

func (f *follower) list(ctx context.Context) (err error) {
	if f.origin, err = originOf(ctx, f.collection); err != nil {
		return err
	}
	f.note(ctx, &Step{Kind: Described, Resource: f.origin.resource})
	f.currentAt, f.changed = time.Now(), sets.New[string]()
	f.version, err = f.collection.List(ctx, f.origin.resource, collection.Listing{}, func(r *record.Record) error {
		f.note(ctx, &Step{Kind: Listed, Record: r})
		return ctx.Err()
	})
	f.synced, f.watchedAt = &Step{Kind: Synced, Version: f.version, At: f.currentAt}, time.Now()
	// After a long list, the state is soon too old to be trusted.
	f.hurry = time.Since(f.currentAt) > time.Second
	return err
}

// follow hands each change to pass, and returns why the history ends.
func (f *follower) follow(ctx context.Context, pass func(watch.EventType, *Step)) error {
	for {
		w := f.nextWatch()
		err := f.watch(ctx, w, pass)
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err := f.ended(ctx, w, err); err != nil {
			return err
		}
	}
}

func (f *follower) watch(ctx context.Context, w *timedWatch, pass func(watch.EventType, *Step)) (err error) {
	guarded, release := f.guard(ctx, w)
	defer func() { err = release(err) }()
	events, err := f.collection.Watch(guarded, f.resumeFrom(), w.lasts)
	if err != nil {
		return err
	}
	defer events.Close()
	w.answeredAt = time.Now()
	if err := f.origin.verify(ctx, f.collection, f.version); err != nil {
		return err
	}
	if f.synced != nil {
		f.note(ctx, f.synced)
		f.synced = nil
	}
	for {
		e, err := events.Next()
		if errors.Is(err, io.EOF) {
			return errClosed
		}
		if err != nil {
			return err
		}
		if err := f.take(ctx, e, pass); err != nil {
			return err
		}
	}
}

// resumeFrom goes back before the last deletions where a watch may have ended in the middle of them.
func (f *follower) resumeFrom() uint64 {
	if f.deleted && f.collection.Expires() {
		return f.version - 1
	}
	return f.version
}

func (f *follower) take(ctx context.Context, e collection.Event, pass func(watch.EventType, *Step)) error {
	switch {
	case e.Type == watch.Bookmark && e.Version <= f.version:
		return nil
	case e.Version < f.version:
		return interrupted("events came out of order")
	case e.Version == f.version && f.changed.Has(e.Record.Key):
		return nil
	case e.Version > f.version:
		f.changed.Clear()
	}
	f.version, f.deleted, f.failures = e.Version, e.Type == watch.Deleted, 0
	if e.Type == watch.Bookmark {
		f.note(ctx, &Step{Kind: Bookmark, Version: e.Version})
		return nil
	}
	f.changed.Insert(e.Record.Key)
	s := &Step{Kind: Changed, Record: e.Record, Version: e.Version, At: time.Now()}
	if f.deleted {
		s.Kind = Deleted
	}
	pass(e.Type, s)
	return nil
}

// ended notes what the end of a watch shows. It returns nil if another can continue it.
func (f *follower) ended(ctx context.Context, w *timedWatch, err error) error {
	_, refused := errors.AsType[*protocol.Refusal](err)
	_, answered := errors.AsType[*apierrors.StatusError](err)
	if w.worked() {
		f.watchedAt, f.failures = time.Now(), 0
	}
	switch {
	case errors.Is(err, errNudged):
		f.hurry = true
	case errors.Is(err, errClosed) && !w.early():
		if w.onTime() {
			f.current(ctx, w.askedAt.Add(w.lasts))
		}
	case errors.Is(err, ErrStuck) && !w.answeredAt.IsZero():
		f.pause(ctx, err)
	case apierrors.IsResourceExpired(err) || apierrors.IsGone(err):
		return interrupted(err.Error())
	case answered && f.collection.ThrottledFor() > 0:
		return f.sitOut(ctx, err)
	case refused || answered || w.answeredAt.IsZero():
		return err
	default:
		return f.brokeOff(ctx, err)
	}
	return nil
}

func (f *follower) current(ctx context.Context, at time.Time) {
	f.currentAt = at
	f.note(ctx, &Step{Kind: Current, At: at})
}

// pause has the next watch show soon whether the pause is over.
func (f *follower) pause(ctx context.Context, why error) {
	f.note(ctx, &Step{Kind: Paused, Err: why})
	f.hurry = true
	f.origin.doubt(history)
}

func (f *follower) sitOut(ctx context.Context, throttled error) error {
	wait := f.collection.ThrottledFor()
	if time.Since(f.watchedAt)+wait > pauseAfter {
		f.pause(ctx, throttled)
	}
	f.hurry = true
	return sleep(ctx, wait)
}

// brokeOff is for a watch that ended before its time. The apiserver does that to a slow
// client, to all when a CRD changes or goes, and when it stops. It may then come back restored.
func (f *follower) brokeOff(ctx context.Context, err error) error {
	f.failures++
	if f.failures == maxFailures {
		return fmt.Errorf("its watches end at once: %w", err)
	}
	f.hurry = true
	f.origin.doubt(everything)
	return sleep(ctx, time.Duration(f.failures-1)*failurePause)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
