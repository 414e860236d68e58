package clients

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// patience covers a silent link's timeout and the longest pauses between retries. What has
// not caught up by then is left for the checkers.
const patience = 90 * time.Second

// await polls until a condition is met, or patience runs out.
func await(ctx context.Context, met func() bool) {
	deadline := time.Now().Add(patience)
	for pause := 10 * time.Millisecond; !met() && time.Now().Before(deadline) && Rest(ctx, pause); {
		pause = min(2*pause, 500*time.Millisecond)
	}
}

// Calm lets the relay catch up, lets the workload run for a time, and lets it catch up again. No fault may be at work.
func (r *Recorder) Calm(ctx context.Context, length time.Duration) (c promise.Calm, err error) {
	if c.Start, c.From, err = r.settle(ctx); err != nil {
		return c, err
	}
	Rest(ctx, length)
	if c.End, c.To, err = r.settle(ctx); err != nil {
		return c, err
	}
	r.Record(func(h *promise.History, _ time.Duration) { h.Calms = append(h.Calms, c) })
	return c, nil
}

// settle waits until every watcher has the cluster's state, and every node says that it is current.
func (r *Recorder) settle(ctx context.Context) (at time.Duration, version uint64, err error) {
	r.HoldWriters(func() {
		if version, err = r.Mark(ctx); err != nil {
			return
		}
		caughtUp := r.caughtUp(ctx)
		await(ctx, caughtUp)
		for _, n := range r.nodes {
			await(ctx, func() bool { return r.Sample(ctx, n) })
		}
		// A watcher may have looked right only because an object's coming and going were both still on their way.
		await(ctx, caughtUp)
		at = r.Now()
	})
	if err != nil {
		return 0, 0, fmt.Errorf("the apiserver takes no write: %w", err)
	}
	return at, version, nil
}

// caughtUp returns the condition that every watcher has its scope as the apiserver has it.
func (r *Recorder) caughtUp(ctx context.Context) func() bool {
	var watchers []*watcher
	r.Record(func(*promise.History, time.Duration) { watchers = slices.Collect(maps.Keys(r.watchers)) })
	wanted := map[*watcher]promise.Read{}
	return func() (done bool) {
		for _, w := range watchers {
			var version uint64
			r.Record(func(*promise.History, time.Duration) { version = w.version })
			// A write whose outcome was unknown may still land.
			if want, known := wanted[w]; !known || version > want.Version {
				wanted[w] = r.fetch(ctx, r.cluster, w.query, allPages)
			}
		}
		behind := func(w *watcher) bool { return w.state == nil || !maps.Equal(w.state, wanted[w].Objects) }
		r.Record(func(*promise.History, time.Duration) { done = !slices.ContainsFunc(watchers, behind) })
		return done
	}
}

// Shelter runs disturb, which must leave a bystander, the cloud and the cluster alone. A calm must have just ended.
func (r *Recorder) Shelter(ctx context.Context, bystander *Node, after promise.Calm, disturb func()) (err error) {
	s := promise.Shelter{Node: bystander.Name, Calm: promise.Calm{Span: promise.Span{Start: after.End}, From: after.To}}
	r.bill(bystander, func() {
		disturb()
		if s.To, err = r.Mark(ctx); err == nil {
			await(ctx, func() bool { return r.reached(bystander, s.To) })
		}
	})
	if err != nil {
		return err
	}
	r.Record(func(h *promise.History, now time.Duration) {
		s.End = now
		h.Shelters = append(h.Shelters, s)
	})
	return nil
}

// reached says whether all of a node's watchers have had the marker at a version.
func (r *Recorder) reached(n *Node, version uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for w := range r.watchers {
		if w.node == n && w.version < version {
			return false
		}
	}
	return true
}
