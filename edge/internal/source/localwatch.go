package source

import (
	"context"
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	bookmarkEvery = time.Minute
	// lastBookmark is how long before its timeout a watch gets one more bookmark.
	lastBookmark = 2 * time.Second
)

// localWatch is the part of a watch that one view serves.
type localWatch struct {
	*Local
	read   *Read
	reader *catalog.Reader
	cursor *snapshot.Cursor
	// first is the state that is still to be sent.
	first *Objects
}

// Watch implements Source. The place in the log is taken before the client learns that its watch has begun.
func (l *Local) Watch(ctx context.Context, read *Read) (*Answer, error) {
	q := catalog.Query{Watch: true, Moved: read.held, Frugal: !read.Initial && read.Version == 0}
	if !read.Initial {
		q.From = read.Version
	}
	reader, answer, err := l.open(ctx, read, q)
	if err != nil {
		return nil, err
	}
	w := &localWatch{Local: l, read: read, reader: reader}
	answer.Events, answer.state = w.run, w.sendState
	answer.first = func() *Objects { return w.first }
	switch err := w.begin(ctx, q.From); {
	case errors.Is(err, snapshot.ErrUncovered):
		answer.Events, answer.covers = nil, func(version uint64) bool { return reader.Snapshot().Resumes(version) }
	case errors.Is(err, snapshot.ErrExpired):
		answer.Events, answer.reader = failing(err), nil
	case err != nil:
		answer.Close()
		if unserved, ok := errors.AsType[*Unserved](err); ok {
			unserved.Resource = answer.Resource
		}
		return nil, err
	}
	return answer, nil
}

func failing(err error) func(context.Context, Sink) error {
	return func(context.Context, Sink) error { return err }
}

func (w *localWatch) begin(ctx context.Context, from uint64) (err error) {
	if from != 0 && w.reader.Rewound(from) {
		return snapshot.ErrExpired
	}
	if from != 0 {
		w.cursor, err = w.reader.Snapshot().Resume(from)
		return err
	}
	if err := reach(ctx, w.reader, w.read.Version); err != nil {
		return err
	}
	s := w.reader.Snapshot()
	w.cursor = s.Follow()
	if w.read.Initial {
		w.first, err = w.page(ctx, w.reader, &Read{Scope: w.read.Scope}, s, nil)
	}
	return err
}

func (w *localWatch) sendState(to Sink) (uint64, error) {
	first := w.first
	if w.first = nil; first == nil {
		return w.cursor.Version(), nil
	}
	for item, err := range first.All {
		if err == nil {
			err = to.Send(Event{Type: watch.Added, Item: item})
		}
		if err != nil {
			return 0, err
		}
	}
	if !w.read.Bookmarks {
		return first.Version, nil
	}
	return first.Version, to.Send(Event{Type: watch.Bookmark, Version: first.Version, EndsState: true})
}

func (w *localWatch) run(ctx context.Context, to Sink) error {
	if _, err := w.sendState(to); err != nil {
		return err
	}
	w.reader.Release()
	switch err := w.follow(ctx, to); {
	case errors.Is(err, mirror.ErrAsleep) || errors.Is(err, snapshot.ErrUncovered):
		return &moved{version: w.cursor.Version()}
	case errors.Is(err, store.ErrGone) && w.cursor.BetweenSteps():
		return &moved{version: w.cursor.Version(), upstream: true}
	case errors.Is(err, mirror.ErrClosed):
		return nil
	case errors.Is(err, snapshot.ErrFellBehind):
		w.expired.Inc()
		return err
	case protocol.GrantRefused.Is(err):
		return snapshot.ErrExpired
	default:
		return err
	}
}

func (w *localWatch) follow(ctx context.Context, to Sink) error {
	watcher := &snapshot.Watcher{
		Filter: w.reader.Filter, Bookmarks: w.read.Bookmarks,
		Announce: func(told snapshot.Told) { w.catchUps.note(w.read, told) },
		Send: func(e snapshot.Event) error {
			return to.Send(Event{Type: e.Type, Item: w.item(w.reader, e.Object, e.Version), Version: e.Version})
		},
	}
	bookmarks := time.NewTimer(untilBookmark(ctx))
	defer bookmarks.Stop()
	for due := false; ctx.Err() == nil; {
		more, err := w.cursor.Drain(watcher)
		// Progress is claimed only by a watcher that has had everything, and only as far as the view is.
		if err == nil && due && w.read.Bookmarks && !w.cursor.Future() {
			err, due = to.Send(Event{Type: watch.Bookmark, Version: w.cursor.Version()}), false
		}
		if err == nil {
			err = to.Flush()
		}
		if err != nil {
			return err
		}
		if !w.reader.Followed() {
			return mirror.ErrAsleep
		}
		select {
		case <-more:
		case <-ctx.Done():
		case <-bookmarks.C:
			due = true
			bookmarks.Reset(untilBookmark(ctx))
		}
	}
	return nil
}

// untilBookmark is the time until the next periodic bookmark.
func untilBookmark(ctx context.Context) time.Duration {
	deadline, _ := ctx.Deadline()
	if left := time.Until(deadline) - lastBookmark; left > 0 {
		return min(left, bookmarkEvery)
	}
	return bookmarkEvery
}
