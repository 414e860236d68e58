package informer

import (
	"context"
	"errors"
	"time"
)

const (
	// usualWatch is short because only a watch that ends on time shows that it was not stuck, and held nothing back.
	usualWatch = 8 * time.Second
	// shortWatch is one that is to bring a bookmark soon. The apiserver sends one 2 s before the end, so it has come by bookmarkAt.
	shortWatch, bookmarkAt = 3 * time.Second, 1100 * time.Millisecond
	// A watch that ends over lateAfter past its timeout shows nothing, and at stuckAfter it is given up.
	lateAfter, stuckAfter = 2 * time.Second, 10 * time.Second

	// CurrentEvery is the longest time between two Current steps of a healthy history.
	CurrentEvery = usualWatch + lateAfter
)

var errNudged = errors.New("nudged")

// timedWatch is the times of one watch.
type timedWatch struct {
	lasts               time.Duration
	askedAt, answeredAt time.Time
}

func (w *timedWatch) early() bool { return time.Since(w.askedAt) < w.lasts }

func (w *timedWatch) onTime() bool { return time.Since(w.answeredAt) < w.lasts+lateAfter }

func (w *timedWatch) worked() bool {
	return !w.answeredAt.IsZero() && time.Since(w.answeredAt) > time.Second
}

func (f *follower) nextWatch() *timedWatch {
	w := &timedWatch{lasts: usualWatch, askedAt: time.Now()}
	if f.hurry {
		w.lasts = shortWatch
	}
	f.hurry = false
	return w
}

// guard returns a watch's context, which ends when that is stuck, nudged or abandoned. release turns the watch's error into that cause.
func (f *follower) guard(ctx context.Context, w *timedWatch) (guarded context.Context, release func(error) error) {
	guarded, cancel := context.WithCancelCause(ctx)
	// A short watch is left its bookmark. It is left its end too, if nudges would otherwise keep the history from being seen to be current.
	var mayBeNudged <-chan time.Time
	switch {
	case w.lasts == usualWatch:
		mayBeNudged = time.After(0)
	case time.Since(f.currentAt) < shortWatch:
		mayBeNudged = time.After(bookmarkAt)
	}
	stuck, done := time.After(w.lasts+stuckAfter), make(chan error)
	go func() {
		var nudge <-chan struct{}
		var cause error
		for cause == nil && guarded.Err() == nil {
			select {
			case <-mayBeNudged:
				nudge = f.nudge
			case <-nudge:
				cause = errNudged
			case <-stuck:
				cause = ErrStuck
			case cause = <-f.abandon:
			case <-guarded.Done():
			}
		}
		cancel(cause)
		done <- cause
	}()
	return guarded, func(err error) error {
		cut := guarded.Err() != nil
		cancel(nil)
		cause := <-done
		// A nudge that comes as the watch fails must not hide the failure.
		if cause == nil || !cut && errors.Is(cause, errNudged) {
			f.hurry = f.hurry || cause != nil
			return err
		}
		return cause
	}
}
