package dynamiccontroller

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// A handler that is behind a node gets lagGrace for events on their way, then bookmarkGrace to fetch a bookmark.
	lagGrace      = 100 * time.Millisecond
	bookmarkGrace = 6 * time.Second
)

// subscription brings one view up to date.
type subscription struct {
	center   *HandlerCenter
	stream   *exchange.Stream
	selector *selector.Selector
	form     form
	// offerFrom is the size of JSON from which the node wants to be asked, or 0.
	offerFrom uint64
	wants     chan *protocol.Want
	accepts   chan struct{}

	// What the node holds once it has read all that was sent.
	position position
	compare  bool
}

// Subscribe catches a view up and leaves it live. The caller has checked the node's right to the scope.
func (c *HandlerCenter) Subscribe(stream *exchange.Stream, request *protocol.Subscribe, scope *selector.Selector) error {
	t, err := c.targetOf(scope.GVR(), scope.Scope().Namespace)
	if err := cmp.Or(c.limits.Resource(t.gvr.GroupResource()), err); err != nil {
		return err
	}
	s := &subscription{
		center: c, stream: stream, selector: scope, wants: make(chan *protocol.Want, 1), accepts: make(chan struct{}, 1),
		position: position{request.Version, request.Digest}, compare: request.Compare, offerFrom: uint64(request.OfferFrom) << 10,
	}
	if request.Metadata {
		s.form = metadataOnly
	}
	stream.OnFrame(s.onFrame)
	running := c.has(t)
	if request.Once && scope.Exact(selector.NameField) != "" && !running {
		return s.refresh(c.api(t), request)
	}
	h, err := c.acquire(stream.Context(), t)
	if err != nil {
		return err
	}
	matcher, err := s.describe(h.resource, request)
	if err != nil {
		return err
	}
	if err := s.awaitFloor(h, request, running); err != nil {
		return err
	}
	l := &SelectorListener{stream: stream, selector: scope, matcher: matcher, form: s.form}
	var polled atomic.Bool
	stream.OnFrame(func(f protocol.Frame) {
		if _, poll := f.(*protocol.Poll); !poll {
			s.onFrame(f)
		} else if !polled.Swap(true) {
			go h.do(func() { polled.Store(false); h.report(l) }) //nolint:errcheck // an ended handler has told the node
		}
	})
	// No events are held back while a snapshot travels: the history has them.
	// If it does not by then, the next round has less to send.
	limit := replayLimit{bytes: anyReplay.bytes, nearNet: true}
	if request.MaxReplay != 0 {
		limit.bytes = int(min(request.MaxReplay, link.MaxBacklog>>11)) << 10
	}
	for first := true; stream.Context().Err() == nil; first, limit = false, anyReplay {
		present, err := h.attach(l, s.position, limit)
		if present == nil {
			if first && err == nil {
				c.metrics.byReplay.Inc()
			}
			return err
		}
		if err := s.send(present); err != nil {
			return err
		}
	}
	return nil
}

func (s *subscription) onFrame(f protocol.Frame) {
	switch f := f.(type) {
	case *protocol.Want:
		select {
		case s.wants <- f:
		default:
		}
	case *protocol.Accept:
		signal(s.accepts)
	}
}

func (s *subscription) describe(resource *protocol.Resource, request *protocol.Subscribe) (*selector.Matcher, error) {
	matcher, err := s.selector.Bind(resource)
	if err == nil && resource.Sum() != request.Resource {
		s.stream.Send(resource)
	}
	return matcher, unsupportedIf(err)
}

// refresh serves a dormant name, which is not worth an informer.
func (s *subscription) refresh(source api, request *protocol.Subscribe) error {
	ctx := s.stream.Context()
	resource, err := source.describe(ctx)
	if err != nil {
		return err
	}
	if _, err := s.describe(resource, request); err != nil {
		return err
	}
	records, version, err := source.list(ctx, resource, s.selector)
	if err != nil {
		return err
	}
	records = s.form.of(records)
	if err := s.send(&snapshot{position: position{version, record.Digest(records)}, records: records}); err != nil {
		return err
	}
	s.stream.Send(&protocol.Live{Version: version, Digest: s.position.digest})
	return nil
}

// awaitFloor waits until the handler cannot take the node back. One that was not running before has listed the present.
func (s *subscription) awaitFloor(h *CommonResourceEventHandler, request *protocol.Subscribe, wasRunning bool) error {
	ctx, floor := s.stream.Context(), max(request.Version, request.Floor)
	if request.Present && wasRunning {
		present, err := s.center.Settle(ctx, s.stream.Session, Write{Scope: s.selector})
		if err != nil {
			return err
		}
		floor = max(floor, present)
	}
	return h.reach(ctx, floor)
}

// reach waits until the handler is as far as a node has been, unless the cluster
// itself is not: then it was restored, and the node must go back.
func (h *CommonResourceEventHandler) reach(ctx context.Context, version uint64) error {
	within := func(grace time.Duration) error {
		limited, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		return h.await(limited, func() bool { return h.version >= version })
	}
	if err := within(lagGrace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	if reached, err := h.source.clusterReached(ctx, version); !reached {
		return err
	}
	signal(h.source.nudge)
	if err := within(bookmarkGrace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	// A resource without a watch cache has no bookmarks. Only a new list helps.
	signal(h.source.abandon)
	return h.await(ctx, func() bool { return h.version >= version })
}

// send moves the node to a snapshot, sending only what it lacks.
func (s *subscription) send(to *snapshot) error {
	commit := &protocol.Commit{Version: to.version, Digest: to.digest, Lag: to.lag}
	method := s.center.metrics.byDigest
	if s.position.version == 0 || s.position.digest != to.digest {
		record.Sort(to.records)
		missing := to.records
		if s.compare {
			method = s.center.metrics.byDifference
			s.stream.Send(&protocol.Snapshot{Compare: true, Runs: record.Outline(to.records)})
			select {
			case want := <-s.wants:
				missing, commit.Drop = record.Missing(to.records, want)
			case <-s.stream.Context().Done():
				return s.stream.Context().Err()
			}
		} else {
			method = s.center.metrics.inFull
			s.stream.Send(&protocol.Snapshot{})
		}
		if err := s.sendChunks(missing, len(to.records)); err != nil {
			return err
		}
	}
	s.stream.Send(commit)
	method.Inc()
	s.position, s.compare = to.position, len(to.records) > 0
	return nil
}
