package mirror

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A snapshot of up to maxUnoffered comes without the round trip of an offer, if it is sure to be affordable and to fit.
	maxUnoffered, minUnoffered = 1 << 20, 32 << 10
	// framesAtOnce bounds a mirror's turn at work.
	framesAtOnce = 1024
)

// ErrCostly means that a view would cost the link more than its readers are worth.
var ErrCostly = errors.New("the view would cost the link more than its readers do")

// ErrDeclined is added to the error of a view that was given up before its objects were sent.
var ErrDeclined = errors.New("it was not fetched")

// subscription is a mirror's open stream.
type subscription struct {
	stream   Stream
	openedAt time.Time
	floor    uint64
	events   events
	// differing is set from Snapshot to Commit.
	differing bool
	// comparison is set meanwhile, if the snapshot compares.
	comparison *comparison
	// vouches says that the view is as current as the stream is.
	vouches bool
	// unread says that the stream may have frames that it has signalled already.
	unread bool
}

var always = func() <-chan struct{} {
	closed := make(chan struct{})
	close(closed)
	return closed
}()

func (s *subscription) ready() <-chan struct{} {
	if s.unread {
		return always
	}
	return s.stream.Ready()
}

func kibibytes(bytes int64) uint32 { return uint32(min(max(bytes>>10, 1), 1<<20)) }

func (r *runner) subscribe(ctx context.Context) error {
	if err := r.replica.Disk.Retry(); err != nil {
		return err
	}
	present, stored := r.replica.Loaded(), r.replica.Disk.Record()
	if present == nil && len(r.staging.objects) == 0 {
		if parts := r.keeper.Parts(); parts != nil {
			if err := r.staging.add(nil, parts.Objects); err != nil {
				r.staging.clear()
			}
		}
	}
	left := r.keeper.Allowance(0) - r.spent
	request := &protocol.Subscribe{
		Scope: stored.Scope, Metadata: stored.Metadata, Once: r.state.Once, Patient: !r.state.Once, Resource: r.resource.Sum(), Warnings: true, Siblings: true,
		Floor: max(r.state.Heard, r.state.Required, stored.Needs(), r.keeper.Floor()), Compare: len(r.staging.objects) > 0,
		OfferFrom: kibibytes(min(left, maxUnoffered, max(r.keeper.FreeDiskSpace()/4, minUnoffered))),
	}
	if left < maxUnoffered {
		request.MaxReplay = kibibytes(left)
	}
	if present != nil {
		request.Compare = request.Compare || present.Len() > 0
		// Only a comparison brings back what the disk has lost.
		if !r.damaged {
			request.Version, request.Digest = present.Version, present.Digest
		}
	}
	stream, err := r.upstream.Subscribe(ctx, request)
	if err == nil {
		r.sub = &subscription{stream: stream, openedAt: time.Now(), floor: request.Floor, events: events{replica: r.replica}}
	}
	return err
}

func (r *runner) unsubscribe() {
	if r.sub.vouches {
		r.markCurrent(r.sub.stream.CurrentAt())
	}
	r.sub.endComparison()
	r.spent += r.sub.stream.Bytes()
	r.sub.stream.Close()
	r.sub = nil
	_ = r.replica.Disk.Reserve(0) // nothing is asked for, so nothing is refused
}

func (r *runner) markCurrent(at time.Time) {
	r.replica.Disk.Mark(func(marks *store.Marks) { marks.CurrentAt = at })
}

// currentAt is what a commit records.
func (r *runner) currentAt() time.Time {
	if r.sub != nil && r.sub.vouches {
		return r.sub.stream.CurrentAt()
	}
	return r.replica.Disk.Record().CurrentAt
}

// receive takes the frames that have come, as far as one commit goes.
func (r *runner) receive(ctx context.Context) {
	if r.replica.working.Acquire(ctx, 1) != nil {
		return
	}
	defer r.replica.working.Release(1)
	sub := r.sub
	err := r.takeFrames(ctx, sub)
	if r.sub != sub {
		return
	}
	if failed := r.flush(ctx); failed != nil {
		err = failed
	}
	if r.sub != sub {
		return
	}
	if err == nil && r.bytes() > r.keeper.Allowance(r.objects) {
		err = ErrCostly
	}
	if err != nil {
		r.fail(ctx, err)
	} else if sub.events.open == nil {
		sub.stream.Settled()
	}
}

func (r *runner) takeFrames(ctx context.Context, sub *subscription) error {
	sub.unread = true
	for range framesAtOnce {
		frame, err := sub.stream.TryNext()
		if frame == nil {
			sub.unread = false
			return err
		}
		if err := r.handle(ctx, frame); err != nil {
			return err
		}
		if _, chunk := frame.(*protocol.Chunk); chunk || r.sub != sub || sub.events.full() {
			break
		}
	}
	return nil
}

func (r *runner) handle(ctx context.Context, frame protocol.Frame) error {
	sub := r.sub
	switch f := frame.(type) {
	case *protocol.Resource:
		r.resource = f
		return nil
	case *protocol.Snapshot:
		return r.onSnapshot(ctx, f)
	case *protocol.Offer:
		return r.onOffer(f)
	case *protocol.Chunk:
		return r.onChunk(f)
	case *protocol.Commit:
		return r.onCommit(ctx, f)
	case *protocol.Unsynced:
		return r.onUnsynced(ctx, f)
	}
	if r.replica.Loaded() == nil || sub.differing {
		return fmt.Errorf("the cloud sent %T before the view had a state", frame)
	}
	switch f := frame.(type) {
	case *protocol.Put:
		return sub.events.put(f)
	case *protocol.Patch:
		return sub.events.patch(f)
	case *protocol.Remove:
		return sub.events.remove(f)
	case *protocol.Progress:
		return r.onProgress(ctx, f)
	case *protocol.Live:
		return r.onLive(ctx, f)
	}
	return nil
}

// flush commits the events that are complete.
func (r *runner) flush(ctx context.Context) error {
	u := r.sub.events.take()
	if u == nil {
		return nil
	}
	u.currentAt = r.currentAt()
	if u.removes() {
		r.replica.Disk.Mark(func(marks *store.Marks) { marks.RemovedAt = time.Now() })
	}
	return r.commit(ctx, u)
}

func (r *runner) flushAll(ctx context.Context) error {
	r.sub.events.closeStep()
	return r.flush(ctx)
}

func (r *runner) commit(ctx context.Context, u *update) error {
	stored := r.replica.Disk.Record()
	if u.restored {
		r.keeper.Restored()
		u.rewound = stored.Version
	}
	// Events that follow from the view show nothing about its history until the cloud has compared the two.
	u.epoch = stored.Epoch
	if u.fresh || u.compared || r.state.Phase == Live {
		u.epoch = r.keeper.Epoch()
	}
	u.whole = u.whole || r.damaged
	if err := r.replica.commit(u, r.keeper); err != nil {
		return err
	}
	r.damaged, r.staging.lost = false, nil
	kind := Committed
	if u.restored {
		kind = Restored
	}
	r.step(ctx, Input{Kind: kind, Version: u.next.Version})
	return nil
}

// save makes what has been heard the position.
func (r *runner) save(ctx context.Context) error {
	present := r.replica.Loaded()
	if present == nil || r.damaged {
		return nil
	}
	return r.commit(ctx, &update{next: present.Next(r.resource, max(r.state.Heard, present.Version)), currentAt: r.currentAt()})
}

// onProgress notes that the view has everything up to a version. That is
// committed only if somebody needs it, which spares an idle node's disk.
func (r *runner) onProgress(ctx context.Context, f *protocol.Progress) error {
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	r.wantNeeded(f.Version)
	r.step(ctx, Input{Kind: Progressed, Version: f.Version})
	return nil
}

// wantNeeded has the position saved once that ends a mark of a missed write.
func (r *runner) wantNeeded(version uint64) {
	for _, w := range r.replica.Disk.Record().Missed {
		if w.Version <= version {
			r.state.Wanted = max(r.state.Wanted, w.Version)
		}
	}
}
