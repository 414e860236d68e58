package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func (r *runner) onSnapshot(ctx context.Context, s *protocol.Snapshot) error {
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	r.sub.differing = true
	r.sub.endComparison()
	if s.Compare {
		r.beginComparison(s.Runs)
	} else {
		r.staging.clear()
	}
	r.step(ctx, Input{Kind: SnapshotBegan})
	return nil
}

// onUnsynced may come in the middle of a snapshot, which then begins again.
func (r *runner) onUnsynced(ctx context.Context, notice *protocol.Unsynced) error {
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	r.sub.differing, r.sub.vouches = false, false
	r.sub.endComparison()
	r.step(ctx, Input{Kind: Unsynced, Err: notice})
	return nil
}

func (r *runner) onOffer(offer *protocol.Offer) error {
	r.objects = offer.Total
	if left := r.keeper.Allowance(offer.Total) - r.bytes(); left < 0 || offer.Cost > uint64(left) {
		return fmt.Errorf("%w; %w", ErrCostly, ErrDeclined)
	}
	if err := r.staging.reserve(offer); err != nil {
		return fmt.Errorf("%w; %w", err, ErrDeclined)
	}
	r.sub.stream.Send(&protocol.Accept{})
	return nil
}

func (r *runner) onChunk(chunk *protocol.Chunk) error {
	if !r.sub.differing {
		return errors.New("the cloud sent a chunk outside a snapshot")
	}
	records := make([]*record.Record, len(chunk.Objects))
	for i, json := range chunk.Objects {
		var err error
		if records[i], err = record.Parse(json); err != nil {
			return err
		}
	}
	return r.staging.add(records, nil)
}

func (r *runner) onCommit(ctx context.Context, c *protocol.Commit) error {
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	if r.resource == nil || c.Version == 0 {
		return errors.New("the cloud sent a state without a description or a version")
	}
	if !r.sub.differing {
		r.staging.clear()
	}
	r.sub.differing = false
	defer r.sub.endComparison()
	if r.staging.complete(c.Drop) != c.Digest {
		r.staging.clear()
		return divergence("a catch-up gives another digest than the cloud's")
	}
	if u := r.catchUpTo(c.Version); u != nil {
		u.currentAt = r.sub.openedAt.Add(-time.Duration(c.Lag) * time.Second)
		// What was staged is counted as the view's from here on.
		r.staging.memory.release()
		if err := r.commit(ctx, u); err != nil {
			return err
		}
	}
	r.staging.clear()
	r.sub.floor = 0
	return nil
}

// catchUpTo returns the update that the staged objects make, or nil if it is not worth a commit.
func (r *runner) catchUpTo(version uint64) *update {
	present, stored := r.replica.Loaded(), r.replica.Disk.Record()
	u := &update{restored: version < r.sub.floor, compared: true}
	var changes, rereads []snapshot.Change
	if present != nil {
		changes, rereads = r.splitRereads(present, changesOf(present, r.staging.objects))
		// On one history, the view would have had such a version of the object already.
		rewritten := slices.ContainsFunc(changes, func(c snapshot.Change) bool { return c.New != nil && c.New.Version <= present.Version })
		// The first release's cloud sends whole objects for a view of metadata.
		u.fresh = rewritten && stored.Metadata
		u.restored = u.restored || version < present.Version || rewritten && !stored.Metadata
	}
	if u.restored && present != nil {
		klog.InfoS("The cluster's history is not the one that a view followed, as after a restore; its watchers must list again",
			"scope", r.replica.Scope.String(), "had", present.Version, "has", version)
	}
	if present == nil || u.restored || u.fresh {
		u.fresh, u.next = true, snapshot.New(r.resource, version, store.Quiet{Since: version})
		for o := range r.staging.held() {
			u.next.Put(o)
		}
		return u
	}
	if len(rereads) > 0 {
		u.steps = []*snapshot.Step{snapshot.NewReread(present.Version, rereads)}
	}
	switch {
	case len(changes)+len(rereads) == 0 && !r.state.Follow && !r.damaged && len(stored.Missed) == 0 && r.resource == present.Resource && stored.Epoch == r.keeper.Epoch():
		return nil
	case version > present.Version:
		u.steps = append(u.steps, snapshot.NewCatchUp(present.Version, version, changes))
	case len(changes) > 0:
		u.steps = append(u.steps, &snapshot.Step{Kind: snapshot.LateEvents, To: version, Changes: changes})
	}
	u.next = present.Next(r.resource, version, u.steps...)
	return u
}

func (r *runner) onLive(ctx context.Context, live *protocol.Live) error {
	if err := r.flushAll(ctx); err != nil {
		return err
	}
	sub, present := r.sub, r.replica.Loaded()
	if live.Digest != present.Digest {
		return divergence("the digests differ")
	}
	currentAt := sub.stream.CurrentAt().Add(-time.Duration(live.Lag) * time.Second)
	var u *update
	switch {
	case live.Version < sub.floor:
		// A cloud that answers from below the floor has found that the cluster was restored.
		u = &update{restored: true, fresh: true, next: snapshot.New(r.resource, live.Version, store.Quiet{Since: live.Version})}
		for o := range present.Objects(snapshot.Range{}, nil) {
			u.next.Put(o)
		}
	case r.resource != present.Resource || r.replica.Disk.Record().Epoch != r.keeper.Epoch():
		u = &update{next: present.Next(r.resource, max(live.Version, present.Version))}
	}
	if u != nil {
		u.compared, u.currentAt = true, currentAt
		if err := r.commit(ctx, u); err != nil {
			return err
		}
	}
	if !sub.vouches || live.Lag != 0 {
		r.markCurrent(currentAt)
	}
	sub.floor, sub.vouches = 0, live.Lag == 0
	r.staging.clear()
	r.wantNeeded(live.Version)
	r.step(ctx, Input{Kind: Reported, Version: live.Version})
	return nil
}
