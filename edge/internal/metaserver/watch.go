package metaserver

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/http"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/view"
	"github.com/metarelay/metarelay/internal/record"
)

const (
	// A watch without a timeout ends after between one and two of these, as at the apiserver.
	defaultWatchTime = 30 * time.Minute
	maxWatchSeconds  = 1 << 30
	bookmarkEvery    = time.Minute
	// lastBookmark is how long before its timeout a watch gets one more bookmark.
	lastBookmark = 2 * time.Second
)

var errClientGone = errors.New("the client has gone")

// watcher is a watch whose headers have been sent.
type watcher struct {
	*read
	client patientWriter
	// ctx ends with the watch: by its timeout, by its client, or with its caller's right.
	ctx context.Context
	// ready is what has been rendered and not yet sent.
	ready render.Pieces
}

func (r *read) watch() error {
	initial := r.options.SendInitialEvents != nil && *r.options.SendInitialEvents
	var err error
	if initial {
		var answered bool
		// The apiserver tells of a version that it has not reached inside the stream.
		if answered, err = r.reach(); answered && !apierrors.IsTimeout(err) {
			return err
		}
	}
	lifetime := defaultWatchTime + rand.N(defaultWatchTime) //nolint:gosec // jitter
	if seconds := r.options.TimeoutSeconds; seconds != nil && *seconds != 0 {
		lifetime = time.Duration(max(min(*seconds, maxWatchSeconds), -1)) * time.Second
	}
	ctx, cancel := context.WithTimeout(r.ctx(), lifetime)
	defer cancel()
	w := &watcher{read: r, client: patientWriter{r.w}, ctx: ctx}

	// The place in the history is taken before the client learns that its watch has begun.
	var state view.State
	var cursor *view.Cursor
	switch {
	case err != nil:
	case initial || r.version == 0:
		state, cursor = r.reader.Follow()
	default:
		cursor, err = r.reader.Resume(r.version)
	}
	r.begin()
	r.w.Header().Set("Content-Type", r.format.WatchContentType())
	r.w.WriteHeader(http.StatusOK)
	if flushed := w.client.flush(); flushed != nil {
		err = errClientGone
	}
	w.end(w.run(initial, state, cursor, err))
	return nil
}

// run sends the events, from the view where it has them, and from the apiserver where only that has.
func (w *watcher) run(initial bool, state view.State, cursor *view.Cursor, err error) error {
	defer func() {
		if cursor != nil {
			cursor.Close()
		}
	}()
	from := w.version
	if w.format.IsTable() && !errors.Is(err, errClientGone) && !apierrors.IsTimeout(err) {
		return w.tables(initial, state, cursor)
	}
	if initial && err == nil {
		err = w.sendState(state)
	}
	for {
		if err == nil {
			err = w.follow(cursor)
			from = cursor.Version()
			cursor.Close()
		}
		if cursor = nil; !errors.Is(err, view.ErrUncovered) {
			return err
		}
		cursor, err = w.backfill(from)
		if err != nil {
			return err
		}
	}
}

// end tells the client why its watch ends, unless that is no failure.
func (w *watcher) end(err error) {
	if err == nil || w.ctx.Err() != nil || errors.Is(err, errClientGone) || errors.Is(err, view.ErrClosed) {
		_ = w.send() // the client may have gone
		return
	}
	if w.add(w.format.ErrorEvent(statusJSON(statusOf(err)))) == nil {
		_ = w.send() // likewise
	}
}

func (w *watcher) add(event render.Pieces, err error) error {
	const piecesAtOnce = 512
	if err != nil {
		return err
	}
	if w.ready = append(w.ready, event...); len(w.ready) >= piecesAtOnce {
		return w.send()
	}
	return nil
}

func (w *watcher) send() error {
	if len(w.ready) == 0 {
		return nil
	}
	if w.pass.Await(w.ctx) != nil {
		return errClientGone
	}
	err := writePieces(w.client, w.ready)
	if w.ready = nil; err != nil || w.client.flush() != nil {
		return errClientGone
	}
	return nil
}

func (w *watcher) bookmark(version uint64, endsList bool) error {
	if !w.options.AllowWatchBookmarks {
		return nil
	}
	return w.add(w.format.Bookmark(version, endsList))
}

func (w *watcher) sendState(state view.State) error {
	for _, object := range state.From("") {
		if err := w.add(w.format.Event(watch.Added, object)); err != nil {
			return err
		}
	}
	return w.bookmark(state.Version, true)
}

func (w *watcher) sendEvent(e view.Event) error {
	object := e.Record
	if e.Type == watch.Bookmark {
		return w.bookmark(e.Version, false)
	}
	if e.Version != object.Version {
		var err error
		if object, err = record.Parse(object.At(e.Version)); err != nil {
			return err
		}
	}
	return w.add(w.format.Event(e.Type, object))
}

// untilBookmark is the time until the next periodic bookmark.
func (w *watcher) untilBookmark() time.Duration {
	deadline, _ := w.ctx.Deadline()
	if left := time.Until(deadline) - lastBookmark; left > 0 {
		return min(left, bookmarkEvery)
	}
	return bookmarkEvery
}

// follow sends the view's events until the watch ends.
func (w *watcher) follow(cursor *view.Cursor) error {
	bookmarks := time.NewTimer(w.untilBookmark())
	defer bookmarks.Stop()
	for due := false; w.ctx.Err() == nil; {
		events, more, ended := cursor.Next()
		for _, e := range events {
			if err := w.sendEvent(e); err != nil {
				return err
			}
		}
		if ended != nil {
			return ended
		}
		// Progress is claimed only by a watcher that has had everything, and only as far as the view is.
		if due && more != nil && cursor.Version() <= w.reader.Version() {
			if err := w.bookmark(cursor.Version(), false); err != nil {
				return err
			}
			due = false
		}
		if more == nil {
			continue
		}
		if err := w.send(); err != nil {
			return err
		}
		select {
		case <-more:
		case <-w.ctx.Done():
		case <-bookmarks.C:
			due = true
			bookmarks.Reset(w.untilBookmark())
		}
	}
	return nil
}
