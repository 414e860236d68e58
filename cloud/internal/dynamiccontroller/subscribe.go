package dynamiccontroller

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// likelyTaken is how much is kept for a node that has yet to accept a view which it wants in full. That spares most views a second list.
	likelyTaken = 64 << 20
	// A catch-up that has failed is tried again after a pause, which doubles between these.
	firstRetry, lastRetry = 250 * time.Millisecond, 10 * time.Second
)

var errUnconfirmed = errors.New("the apiserver does not tell its present state")

// subscription brings one view up to date, and leaves it live.
type subscription struct {
	*transfer
	slot     *slot
	selector *selector.Selector
	want     *want
	// present says that the handler must be shown to be as far as the apiserver is now.
	present bool
	stall   stall
}

// Subscribe catches a view up and leaves it live. The caller has checked the node's right to the scope.
func (c *HandlerCenter) Subscribe(stream *exchange.Stream, request *protocol.Subscribe, scope *selector.Selector) error {
	ctx := stream.Context()
	t, err := c.relayed(scope)
	if err != nil {
		return err
	}
	s := &subscription{transfer: newTransfer(stream, request, c.topology, &c.metrics), selector: scope}
	stream.OnFrame(s.onFrame)
	if request.Once && scope.Exact(selector.NameField) != "" && c.readyHandler(t) == nil {
		return s.refresh(c.collectionOf(t))
	}
	var started bool
	if s.slot, started, err = c.acquire(stream, t); err != nil {
		return err
	}
	// A handler that starts now will list the present.
	s.present = request.Present && !started
	s.want = s.slot.wants.hold(scope, s.form(), s.allowance())
	s.slot.subscribe(stream, s.want)
	return s.run(ctx)
}

func (s *slot) subscribe(stream *exchange.Stream, w *want) {
	s.subscribers.Add(1)
	stream.OnEnd(func() {
		s.wants.release(w)
		s.subscribers.Add(-1)
	})
}

// relayed returns a scope's target, or a refusal that names the operator's setting.
func (c *HandlerCenter) relayed(scope *selector.Selector) (collection.Target, error) {
	t, outside := c.targetOf(scope.GVR(), scope.Scope().Namespace)
	return t, cmp.Or(c.limits.Resource(t.GVR.GroupResource()), outside)
}

// allowance is how much is kept for the view before it is certain that the node takes it.
func (s *subscription) allowance() int64 {
	switch request := s.request; {
	case request.Version != 0 || request.OfferFrom == 0:
		return firm
	case request.MaxReplay != 0:
		return maxWeighed
	}
	return likelyTaken
}

// refresh serves a dormant name, which is not worth an informer.
func (s *subscription) refresh(from *collection.Collection) error {
	if err := s.sendListed(s.stream.Context(), from, s.selector, likelyTaken); err != nil {
		return err
	}
	s.stream.Send(&protocol.Live{Version: s.position.version, Digest: s.position.digest})
	return nil
}

// run has a patient node wait through any trouble. Another is refused, and asks again.
func (s *subscription) run(ctx context.Context) error {
	var failure *trouble
	for pause := firstRetry; ; pause = min(2*pause, lastRetry) {
		h, err := s.awaitHandler(ctx)
		if err != nil {
			return err
		}
		err = s.catchUp(ctx, h)
		if ctx.Err() != nil || !passes(err) || errors.Is(err, errStopped) {
			return err
		}
		failure = troubleAfter(failure, s.slot.center.cluster, s.slot.collection.Target, err)
		if err := s.tell(failure); err != nil {
			return err
		}
		sleep(ctx, max(pause, s.slot.collection.ThrottledFor()))
	}
}

func (s *subscription) catchUp(ctx context.Context, h *CommonResourceEventHandler) error {
	matcher, err := h.shape.bind(s.selector)
	if err != nil {
		return err
	}
	s.describe(*h.shape.resource)
	if err := s.awaitFloor(ctx, h); err != nil {
		return err
	}
	h.awaitStamps(ctx)
	l := &SelectorListener{
		stream: s.stream, selector: s.selector, matcher: matcher, form: s.form(), want: s.want,
		once: s.request.Once, siblings: takesSiblings(s.request, s.selector), subscribedAt: positionOf(s.request),
	}
	answerPoll := h.pollsOf(l)
	s.stream.OnFrame(func(f protocol.Frame) {
		s.onFrame(f)
		answerPoll(f)
	})
	// No events are held back while a snapshot travels: the history has them.
	// If it does not by then, the next round has less to send.
	limit := replayLimit{bytes: anyReplay.bytes, nearNet: true}
	if s.request.MaxReplay != 0 {
		limit.bytes = int(min(s.request.MaxReplay, link.MaxBacklog>>11)) << 10
	}
	for first := true; ctx.Err() == nil; first, limit = false, anyReplay {
		present, err := h.attach(l, s.position, limit)
		if err != nil {
			return err
		}
		if present == nil {
			// That frees the subscription, which is larger than all that a live view needs.
			s.stream.OnFrame(answerPoll)
			if first {
				s.metrics.byReplay.Inc()
			}
			return nil
		}
		if err := s.sendFrom(h, l, present); err != nil {
			return err
		}
	}
	return nil
}

// sendFrom begins no snapshot again until the bodies are there that the last one failed for.
func (s *subscription) sendFrom(h *CommonResourceEventHandler, l *SelectorListener, present *snapshot) (err error) {
	complete := func() (*snapshot, error) {
		whole, err := h.complete(l)
		s.stall.lacksBodies = err != nil
		return whole, err
	}
	if s.stall.lacksBodies {
		if present, err = complete(); err != nil {
			return err
		}
	}
	s.stall.forget()
	return s.send(present, complete)
}

// pollsOf returns what answers a listener's polls, and ignores other frames.
func (h *CommonResourceEventHandler) pollsOf(l *SelectorListener) func(protocol.Frame) {
	var polled atomic.Bool
	return func(f protocol.Frame) {
		if _, poll := f.(*protocol.Poll); poll && !polled.Swap(true) {
			go h.do(func() { polled.Store(false); h.report(l) }) //nolint:errcheck // an ended handler has told the node
		}
	}
}

// awaitFloor waits until the handler cannot take the node back.
func (s *subscription) awaitFloor(ctx context.Context, h *CommonResourceEventHandler) error {
	floor := max(s.position.version, s.request.Floor)
	if s.present {
		present, _ := s.slot.center.Settle(ctx, s.stream.Session, Write{Scope: s.selector})
		if present == 0 {
			return errUnconfirmed
		}
		floor = max(floor, present)
	}
	return h.reach(ctx, floor)
}
