package dynamiccontroller

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
)

const (
	stampsAtOnce = 4
	// A stamp that fails is tried again after a pause, which doubles between these.
	firstStampRetry, lastStampRetry = 250 * time.Millisecond, time.Minute
	// A stamp that is wrong only because endpoints have moved, or somebody has taken it away, waits for restampAfter.
	// Otherwise each write of a controller would cost another.
	restampAfter = time.Minute
)

// stampOrder asks for an object to have the right stamp, and a version above after.
type stampOrder struct {
	key   string
	after uint64
}

// stamper writes a handler's stamps. Its queue has at most one order for each object.
type stamper struct {
	// Fixed.
	handler *CommonResourceEventHandler
	queue   workqueue.TypedRateLimitingInterface[string]
	logging rate.Sometimes

	mu    sync.Mutex
	after map[string]uint64
}

// newStamper returns one that must be run.
func newStamper(h *CommonResourceEventHandler) *stamper {
	backoff := workqueue.NewTypedItemExponentialFailureRateLimiter[string](firstStampRetry, lastStampRetry)
	return &stamper{handler: h, queue: workqueue.NewTypedRateLimitingQueue(backoff), logging: rate.Sometimes{Interval: lastStampRetry}, after: map[string]uint64{}}
}

func (s *stamper) now(o stampOrder) {
	s.note(o)
	s.queue.Add(o.key)
}

func (s *stamper) later(o stampOrder) {
	s.note(o)
	s.queue.AddAfter(o.key, restampAfter)
}

func (s *stamper) note(o stampOrder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.after[o.key] = max(s.after[o.key], o.after)
}

func (s *stamper) take(key string) stampOrder {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer delete(s.after, key)
	return stampOrder{key, s.after[key]}
}

func (s *stamper) run(ctx context.Context) {
	var workers sync.WaitGroup
	for range stampsAtOnce {
		workers.Go(func() {
			for key, over := s.queue.Get(); !over; key, over = s.queue.Get() {
				s.stamp(ctx, s.take(key))
				s.queue.Done(key)
			}
		})
	}
	<-ctx.Done()
	s.queue.ShutDown()
	workers.Wait()
}

func (s *stamper) stamp(ctx context.Context, o stampOrder) {
	h := s.handler
	unwritten, err := h.confiner.topology.Stamp(ctx, h.slot.collection, o.key, o.after)
	if err == nil || ctx.Err() != nil {
		s.queue.Forget(o.key)
		return
	}
	s.logging.Do(func() {
		klog.ErrorS(err, "Cannot annotate endpoints that are confined to sites, so informers on nodes may miss a change of the sites until their next resync",
			"resource", h.slot.collection.GVR.GroupResource().String(), "object", o.key)
	})
	if unwritten != nil {
		_ = h.do(func() { h.unstamped(unwritten) }) // the next handler lists it anyway
	}
	s.note(o)
	s.queue.AddRateLimited(o.key)
}
