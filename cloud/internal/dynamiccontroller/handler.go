package dynamiccontroller

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// progressEvery spaces the bookmarks that are passed on to nodes. They only keep
// positions recent, which is worth few bytes.
const progressEvery = 5 * time.Minute

// CommonResourceEventHandler follows one resource through one unbroken history.
// When that breaks it ends, and its listeners catch up with its successor.
type CommonResourceEventHandler struct {
	// Fixed.
	center   *HandlerCenter
	source   *source
	commands chan func()
	synced   chan struct{}
	done     chan struct{}

	resource *protocol.Resource // set before synced is closed
	err      error              // set before done is closed

	// Owned by run's goroutine, so a listener's snapshot and its first event cannot race.
	version    uint64
	objects    objects
	history    history
	listeners  *listeners
	waiters    []*waiter
	progressAt time.Time
	expiries   expiries
	liveness   liveness
}

// waiter waits for the handler's state to meet a condition.
type waiter struct {
	met  func() bool
	done chan struct{}
}

func newHandler(from api, center *HandlerCenter) *CommonResourceEventHandler {
	return &CommonResourceEventHandler{
		center: center, source: newSource(from),
		commands: make(chan func()), synced: make(chan struct{}), done: make(chan struct{}),
		objects: newObjects(), listeners: newListeners(), progressAt: time.Now(),
	}
}

func (h *CommonResourceEventHandler) run(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx)
	var informer sync.WaitGroup
	informer.Go(func() { h.source.run(ctx) })
	h.err = h.loop(ctx)
	close(h.done)
	if audience := h.listeners.everyone(); len(audience) > 0 {
		h.center.metrics.listeners.Sub(float64(len(audience)))
		h.center.deliver(exchange.Delivery{To: audience, Frame: protocol.Encode(exchange.RefusalOf(h.err))})
	}
	stop()
	informer.Wait()
}

// loop releases the steps in the order in which the source numbered them: events
// take the longer way, through the informer, and a bookmark must not overtake them.
func (h *CommonResourceEventHandler) loop(ctx context.Context) error {
	early := map[uint64]*step{}
	for next := uint64(1); ; {
		select {
		case <-ctx.Done():
			return protocol.Unavailable.Because("the informer was stopped")
		case command := <-h.commands:
			command()
		case <-h.expiries.complete:
			h.applyExpiries()
		case <-h.liveness.overdue:
			h.fallBehind()
		case s := <-h.source.steps:
			for early[s.number] = s; early[next] != nil; next++ {
				s = early[next]
				delete(early, next)
				h.source.released()
				if s.end != nil {
					if h.resource != nil {
						h.center.metrics.breaks.Inc()
					}
					return s.end
				}
				h.apply(s)
			}
		}
		h.waiters = slices.DeleteFunc(h.waiters, func(w *waiter) bool {
			met := w.met()
			if met {
				close(w.done)
			}
			return met
		})
	}
}

func (h *CommonResourceEventHandler) apply(s *step) {
	if !h.expiries.takes(s) {
		h.applyExpiries()
	}
	switch {
	case s.resource != nil:
		for _, r := range s.listed {
			h.objects.replace(nil, r)
		}
		h.version, h.resource, h.history.floor = s.version, s.resource, s.version
		h.confirm(s.currentAt)
		close(h.synced)
	case s.deleted && h.source.api.expires():
		h.expiries.add(s)
	case s.record != nil:
		h.applyEvent(s, false, h.center.deliver)
	case !s.currentAt.IsZero():
		h.confirm(s.currentAt)
	default:
		h.applyBookmark(s.version)
	}
}

func (h *CommonResourceEventHandler) applyEvent(s *step, shared bool, deliver func(exchange.Delivery)) {
	e := &event{old: h.objects.byKey[s.record.Key], version: s.version, shared: shared}
	if !s.deleted {
		e.new = s.record
	}
	h.version = s.version
	h.objects.replace(e.old, e.new)
	h.history.add(e)
	h.listeners.fanOut(e, deliver)
	h.center.metrics.events.Inc()
	h.center.metrics.lag.Observe(time.Since(s.readAt).Seconds())
}

func (h *CommonResourceEventHandler) applyBookmark(version uint64) {
	h.version = version
	if time.Since(h.progressAt) >= progressEvery {
		h.progressAt = time.Now()
		h.center.deliver(exchange.Delivery{To: h.listeners.everyone(), Frame: protocol.Encode(&protocol.Progress{Version: version})})
	}
}

func (h *CommonResourceEventHandler) ended() bool {
	select {
	case <-h.done:
		return true
	default:
		return false
	}
}

// do runs a command in the handler's goroutine, and waits for it.
func (h *CommonResourceEventHandler) do(command func()) error {
	ran := make(chan struct{})
	select {
	case h.commands <- func() { defer close(ran); command() }:
		<-ran
		return nil
	case <-h.done:
		return h.err
	}
}

// await waits until met, which runs in the handler's goroutine, says yes.
func (h *CommonResourceEventHandler) await(ctx context.Context, met func() bool) error {
	w := &waiter{met: met, done: make(chan struct{})}
	if err := h.do(func() { h.waiters = append(h.waiters, w) }); err != nil {
		return err
	}
	select {
	case <-w.done:
		return nil
	case <-h.done:
		return h.err
	case <-ctx.Done():
		// On a busy replica the time may be up although the condition was met at once.
		err := ctx.Err()
		_ = h.do(func() { // an ended handler has no waiters
			if i := slices.Index(h.waiters, w); i >= 0 {
				h.waiters = slices.Delete(h.waiters, i, i+1)
			} else {
				err = nil
			}
		})
		return err
	}
}

// position is a state of a view.
type position struct {
	version uint64
	digest  protocol.Digest
}

// snapshot is the state of a view, with its objects in no order.
type snapshot struct {
	position
	records []*record.Record
	lag     uint32
}

// attach makes a listener live if the history leads from the node's position to
// the present, and replays that. Otherwise it returns the present.
func (h *CommonResourceEventHandler) attach(l *SelectorListener, from position, limit replayLimit) (present *snapshot, err error) {
	err = h.do(func() {
		now := position{h.version, h.digest(l)}
		missed, ok := h.history.between(from, now, l)
		if !ok || !limit.allows(missed) {
			present = &snapshot{now, h.selected(l), h.lag()}
			return
		}
		for _, m := range missed {
			l.stream.SendEncoded(m.frame(m.effect), nil)
		}
		l.stream.Send(h.live(now.digest))
		h.listeners.add(l, now.digest)
		h.center.metrics.listeners.Inc()
		context.AfterFunc(l.stream.Context(), func() { h.detach(l) })
	})
	return present, err
}

func (h *CommonResourceEventHandler) detach(l *SelectorListener) {
	_ = h.do(func() { // an ended handler has no listeners
		h.listeners.remove(l)
		h.center.metrics.listeners.Dec()
	})
}

// report tells a listener's node where it stands, behind every event so far.
func (h *CommonResourceEventHandler) report(l *SelectorListener) {
	l.stream.Send(h.live(h.digest(l)))
}

func (h *CommonResourceEventHandler) digest(l *SelectorListener) protocol.Digest {
	if g := h.listeners.groups[l.groupKey()]; g != nil {
		return g.digest
	}
	return record.Digest(h.selected(l))
}

func (h *CommonResourceEventHandler) selected(l *SelectorListener) []*record.Record {
	return l.form.of(h.objects.selected(l.selector, l.matcher))
}
