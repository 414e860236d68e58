package dynamiccontroller

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// progressEvery spaces the bookmarks that are passed on to nodes. They only keep
	// positions recent, which is worth few bytes.
	progressEvery = 5 * time.Minute
	// slowAfter is how long a first list takes before it counts as trouble.
	slowAfter = 10 * time.Second
	// Wants that end within sweepAfter of each other share one pass over the history.
	sweepAfter = time.Second
)

// errPaused sends a node to subscribe again, and then to wait.
var errPaused = protocol.Interrupted.Because("the cloud's watch has stopped")

// CommonResourceEventHandler follows one resource through one unbroken history.
// When that breaks it ends, and its listeners catch up with its successor.
type CommonResourceEventHandler struct {
	// Fixed.
	*inbox
	slot     *slot
	deliver  func(exchange.Delivery)
	metrics  *metrics
	informer *informer.Informer
	filler   *filler
	frontier *frontier
	objects  *objects
	confiner *confiner

	shape      *shape // set before the handler is ready
	lastChange atomic.Uint64

	// Owned by run's goroutine, so a listener's snapshot and its first event cannot race.
	// version is 0 until the first list is complete.
	version    uint64
	history    history
	listeners  *listeners
	progressAt time.Time
	expiries   expiries
	liveness   liveness
	// listedAt is when the first list last brought something.
	listedAt time.Time
	// slow fires if the first list takes long, and sweep when bodies are to be let go.
	slow, sweep <-chan time.Time
}

func newHandler(s *slot) *CommonResourceEventHandler {
	h := &CommonResourceEventHandler{
		inbox: newInbox(), slot: s, deliver: s.center.deliver, metrics: &s.center.metrics, informer: informer.New(s.collection),
		frontier: newFrontier(s.collection), objects: newObjects(), listeners: newListeners(), progressAt: time.Now(), slow: time.After(slowAfter),
	}
	h.filler, h.confiner = newFiller(h), newConfiner(h)
	return h
}

// beginPaused keeps the handler from being ready until one of its watches has worked.
func (h *CommonResourceEventHandler) beginPaused() {
	h.refuse(errPaused)
	h.informer.Nudge()
}

func (h *CommonResourceEventHandler) run(ctx context.Context) {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helping, stop := context.WithCancel(ctx)
	defer stop()
	helpers.Go(func() { h.informer.Run(helping) })
	helpers.Go(func() { h.filler.run(helping) })
	steps := h.informer.Steps()
	if h.confiner.kind != sites.Other {
		admitted := make(chan *informer.Step)
		steps = admitted
		helpers.Go(func() { h.confiner.admit(helping, h.informer.Steps(), admitted) })
		helpers.Go(func() { h.confiner.stamper.run(helping) })
	}
	err := h.loop(ctx, steps)
	h.slot.setFailed(ctx, err)
	if gone := h.slot.status.Load().gone; gone != nil {
		err = gone
	} else {
		err = protocol.Interrupted.Because("the cloud lists the resource again")
	}
	h.close(err)
	h.dismiss(err)
}

func (h *CommonResourceEventHandler) loop(ctx context.Context, steps <-chan *informer.Step) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case command := <-h.commands:
			command()
		case <-h.expiries.complete:
			h.applyExpiries()
		case <-h.liveness.overdue:
			h.fallBehind()
		case <-h.slow:
			h.slot.setFailed(ctx, errSlow)
		case <-h.slot.wants.shrunk:
			if h.sweep == nil {
				h.sweep = time.After(sweepAfter)
			}
		case <-h.sweep:
			h.dropUnwanted()
		case <-h.confiner.changed:
			h.confiner.scheduleRecheck()
		case <-h.confiner.recheck:
			h.confiner.recheckAll(h.objects)
		case s := <-steps:
			if s.Kind == informer.End {
				return h.ended(s.Err)
			}
			h.apply(ctx, s)
			h.informer.Taken(s)
		}
		h.wakeWaiters()
	}
}

func (h *CommonResourceEventHandler) ended(why error) error {
	klog.V(1).InfoS("An informer stopped", "resource", h.slot.collection.GVR.String(), "namespace", h.slot.collection.Namespace, "cause", why.Error())
	if h.version != 0 {
		h.metrics.breaks.Inc()
	}
	return why
}

func (h *CommonResourceEventHandler) apply(ctx context.Context, s *informer.Step) {
	if !h.expiries.takes(s) {
		h.applyExpiries()
	}
	switch s.Kind {
	case informer.Described:
		h.shape = newShape(s.Resource)
		h.slot.wants.reshape(h.shape)
	case informer.Listed:
		e := h.entryOf(s.Record)
		h.replace(h.objects.byKey[e.key], e)
		h.confiner.listed(e)
		h.listedAt = time.Now()
	case informer.Synced:
		h.version, h.history.floor = s.Version, s.Version
		h.listedAt, h.slow = time.Now(), nil
		h.lastChange.Store(s.Version)
		h.confirm(s.At)
		if h.refusing == nil {
			h.slot.setReady(h)
		}
	case informer.Changed, informer.Deleted:
		if s.Kind == informer.Deleted && h.slot.collection.Expires() {
			h.expiries.add(s)
		} else {
			h.applyEvent(s, false, h.deliver)
		}
	case informer.Bookmark:
		h.applyBookmark(s.Version)
	case informer.Current:
		h.confirm(s.At)
		if h.refusing != nil {
			h.refuse(nil)
			h.slot.setReady(h)
		}
	case informer.Paused:
		h.slow = nil
		h.slot.setFailed(ctx, s.Err)
		h.refuse(errPaused)
		h.dismiss(errPaused)
	case informer.End:
	}
}

func (h *CommonResourceEventHandler) entryOf(r *record.Record) *entry {
	r, siting := h.confiner.site(r)
	e := h.shape.entryOf(r)
	e.siting, e.named = siting, namedIn(h.slot.collection.GVR.GroupResource(), r)
	if e.split() != nil {
		e.keep(r.JSON, formSet{wholeObjects: true, metadataOnly: true})
	} else {
		e.keep(r.JSON, h.slot.wants.admit(e))
	}
	return e
}

// replace swaps an entry for its successor. Either may be nil.
func (h *CommonResourceEventHandler) replace(old, next *entry) {
	h.objects.replace(old, next)
	h.confiner.replace(old, next)
}

func (h *CommonResourceEventHandler) applyEvent(s *informer.Step, shared bool, deliver func(exchange.Delivery)) {
	e := &event{old: h.objects.byKey[s.Record.Key], version: s.Version, shared: shared}
	if s.Kind == informer.Changed {
		e.new = h.entryOf(s.Record)
	}
	h.version = s.Version
	h.lastChange.Store(s.Version)
	h.replace(e.old, e.new)
	h.confiner.written(e)
	h.listeners.fanOut(e, h.objects, deliver)
	h.history.add(e)
	h.metrics.events.Inc()
	h.metrics.lag.Observe(time.Since(s.At).Seconds())
}

func (h *CommonResourceEventHandler) applyBookmark(version uint64) {
	h.version = version
	if time.Since(h.progressAt) >= progressEvery {
		h.progressAt = time.Now()
		h.listeners.flushAll(h.deliver)
		h.deliver(exchange.Delivery{To: h.listeners.everyone(), Frame: protocol.Encode(&protocol.Progress{Version: version}), Idle: true})
	}
}

// dismiss ends all listeners' streams.
func (h *CommonResourceEventHandler) dismiss(why error) {
	if audience := h.listeners.everyone(); len(audience) > 0 {
		h.metrics.listeners.Sub(float64(len(audience)))
		h.deliver(exchange.Delivery{To: audience, Frame: protocol.Encode(exchange.RefusalOf(why)), Last: true})
	}
	h.listeners = newListeners()
}

func (h *CommonResourceEventHandler) dropUnwanted() {
	h.sweep = nil
	for _, w := range h.slot.wants.takeEnded() {
		for _, e := range h.objects.selected(w.selector, w.matcher) {
			if e.kept != nil {
				e.keepOnly(h.slot.wants.of(e))
			}
		}
	}
	h.history.keepOnly(h.slot.wants.of)
}
