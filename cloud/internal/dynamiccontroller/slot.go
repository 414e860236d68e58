package dynamiccontroller

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// restartPause separates a resource's handlers, so that one that keeps failing does not hammer the apiserver.
	restartPause = 200 * time.Millisecond
	// The pause grows with the trouble's age, up to these: in its first minute, after that, and if no node wants the resource.
	earlyPause, latePause, unwantedPause = 3 * time.Second, 10 * time.Second, time.Minute
	// It is also so many times as long as a list that failed, up to longestPause.
	pausePerList, longestPause = 4, 2 * time.Minute
	// It doubles after each history that has broken within shortLived.
	shortLived = 2 * time.Second
	// seedsAtOnce bounds the lists of single scopes that are made while the resource cannot be followed.
	seedsAtOnce = 4
)

// status is a slot at one moment. With none of its first three fields, a handler is starting.
type status struct {
	// ready is a handler that is current.
	ready *CommonResourceEventHandler
	// trouble lasts through the next handler's start.
	trouble *trouble
	// gone is the last word.
	gone error
	// replaced is closed when there is a newer status.
	replaced chan struct{}
}

// slot is one resource's place in the center. It runs one handler after the other for as long as it is used.
type slot struct {
	// Fixed.
	center     *HandlerCenter
	collection *collection.Collection
	wants      *wants
	seeding    *semaphore.Weighted
	stop       context.CancelFunc
	// joined signals a new subscriber.
	joined  chan struct{}
	vacated chan struct{}

	status atomic.Pointer[status]
	// subscribers counts the users that are nodes.
	subscribers atomic.Int32
	// reported is owned by run's goroutine.
	reported *trouble

	// Under the center's mutex.
	users int
	idle  *time.Timer
}

func newSlot(c *HandlerCenter, t collection.Target, stop context.CancelFunc) *slot {
	s := &slot{
		center: c, collection: collection.New(c.cluster, c.limits, t), wants: newWants(c.idleTime), seeding: semaphore.NewWeighted(seedsAtOnce),
		stop: stop, joined: make(chan struct{}, 1), vacated: make(chan struct{}),
	}
	s.status.Store(&status{replaced: make(chan struct{})})
	return s
}

var errStopped = protocol.Unavailable.Because("the informer was stopped")

func (s *slot) run(ctx context.Context) {
	for pause, brokeAtOnce := restartPause, false; ; {
		began := time.Now()
		h := newHandler(s)
		if brokeAtOnce && s.status.Load().trouble != nil {
			h.beginPaused()
		}
		s.center.metrics.informers.Inc()
		h.run(ctx)
		s.center.metrics.informers.Dec()
		brokeAtOnce = h.version != 0 && time.Since(h.listedAt) < shortLived
		switch {
		case brokeAtOnce:
			pause = min(2*pause, latePause)
		case h.version == 0 && !h.listedAt.IsZero():
			pause = min(pausePerList*h.listedAt.Sub(began), longestPause)
		default:
			pause = 0
		}
		pause = max(pause, restartPause)
		sleep(ctx, max(pause, s.collection.ThrottledFor()))
		if s.status.Load().gone != nil {
			return
		}
		s.awaitRetry(ctx)
	}
}

// awaitRetry waits for a trouble to pass, or for a subscriber who may be luckier.
func (s *slot) awaitRetry(ctx context.Context) {
	t := s.status.Load().trouble
	if t == nil {
		return
	}
	age, longest := time.Since(t.since), latePause
	switch {
	case t.cause == forbidden && s.subscribers.Load() == 0:
		longest = unwantedPause
	case t.cause == unreachable || age < time.Minute:
		longest = earlyPause
	}
	select {
	case <-time.After(min(age/2, longest)):
	case <-s.joined:
	case <-ctx.Done():
	}
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

func (s *slot) setReady(h *CommonResourceEventHandler) {
	if t := s.reported; t != nil && t.cause != unreachable {
		klog.InfoS("Following a resource again", "resource", t.resource)
	}
	s.publish(&status{ready: h})
}

// setFailed is for a handler that is paused, slow or at its end.
func (s *slot) setFailed(ctx context.Context, err error) {
	before := s.status.Load().trouble
	switch {
	case ctx.Err() != nil:
		s.publish(&status{gone: errStopped})
	case final(err):
		s.publish(&status{gone: err})
	case protocol.Interrupted.Is(err):
		s.publish(&status{trouble: before})
	default:
		s.publish(&status{trouble: troubleAfter(before, s.center.cluster, s.collection.Target, err)})
	}
}

func (s *slot) publish(next *status) {
	reported := next.trouble
	// The cloud's own jobs have other ways where they lack a permission.
	if reported != nil && reported.cause == forbidden && s.subscribers.Load() == 0 && s.reported == nil {
		reported = nil
	}
	s.center.metrics.troubles.replace(s.reported, reported)
	s.reported = reported
	next.replaced = make(chan struct{})
	close(s.status.Swap(next).replaced)
}
