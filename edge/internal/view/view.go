package view

import (
	"context"
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// viewOverhead is what a view counts against the disk budget besides its objects.
const viewOverhead = 1 << 10

// view is what the node holds for one scope. It is awake while it has a follower,
// and live while that follower is caught up. Otherwise it is dormant, on disk only.
type view struct {
	// Fixed.
	manager  *Manager
	selector *selector.Selector

	// writing is held by whoever may change the view on disk, as a follower does for its whole life.
	writing sync.Mutex

	// The rest is guarded by the manager's mutex.
	stored   store.View
	follower *follower
	content  *content // nil until the follower has loaded or received it
	changed  chan struct{}
	removed  bool

	// held keeps the view awake for good.
	held bool
	// opener is the caller whose limit the view counts against while awake.
	opener  string
	readers int
	idle    *time.Timer
	checkAt time.Time
	// orphaned counts the checks in a row at which nobody had a right to the view.
	orphaned int
	// unmarked says that stored.Marks are newer than the disk's.
	unmarked bool

	live bool
	// patientUntil is how long readers wait for the view's first catch-up since it woke.
	patientUntil time.Time
	// problem is why the last attempt to catch up failed, if the link was not the reason.
	problem error
	// heard is a version up to which the view has every change, though it may not be committed as its position.
	heard uint64
	// wanted is a version that a reader waits for, and reports counts the cloud's reports of its position.
	wanted, reports uint64
}

func (v *view) ready() bool { return v.stored.Version != 0 }

func (v *view) behind() bool { return max(v.heard, v.stored.Version) < v.stored.Needs }

func (v *view) size() int64 { return v.stored.Bytes + viewOverhead }

func (v *view) notify() {
	close(v.changed)
	v.changed = make(chan struct{})
}

// await waits for a condition. The manager's mutex is held, except while it waits.
func (v *view) await(ctx context.Context, met func() bool) error {
	for !met() {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		changed := v.changed
		v.manager.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		v.manager.mu.Lock()
	}
	return nil
}

// poke makes the follower look at what is wanted of it.
func (v *view) poke() {
	if v.follower != nil {
		select {
		case v.follower.poked <- struct{}{}:
		default:
		}
	}
}

func (v *view) currency() (currentAt time.Time, stale bool) {
	if !v.live {
		return v.stored.CurrentAt, true
	}
	if link, _ := v.manager.uplink.State(); !link.Online() {
		return link.Heard, true
	}
	return time.Now(), false
}

func (v *view) endLive() {
	if v.live {
		v.stored.CurrentAt, _ = v.currency()
		v.live, v.unmarked = false, true
	}
}

// wake gives the view a follower. One that only checks ends when the view has caught up.
func (v *view) wake(onlyCheck bool) {
	m := v.manager
	if v.follower != nil || m.ctx.Err() != nil {
		if v.follower != nil && !onlyCheck {
			v.follower.onlyCheck = false
		}
		return
	}
	ctx, stop := context.WithCancel(m.ctx)
	f := &follower{view: v, stop: stop, poked: make(chan struct{}, 1), onlyCheck: onlyCheck}
	v.follower, v.problem, v.patientUntil = f, nil, time.Now().Add(catchUpWait)
	m.awake[v] = struct{}{}
	m.following.Go(func() { f.run(ctx) })
}

// sleep frees the view's memory and its listener in the cloud. One that never got its first state is forgotten.
func (v *view) sleep() {
	if v.idle != nil {
		v.idle.Stop()
	}
	if v.follower == nil {
		return
	}
	v.endLive()
	v.follower.stop()
	v.follower, v.content, v.opener, v.unmarked = nil, nil, "", true
	delete(v.manager.awake, v)
	if !v.ready() {
		v.manager.remove(v)
	}
	v.notify()
}

// startIdling lets an awake view without readers go dormant after the idle time.
func (v *view) startIdling() {
	if v.readers > 0 || v.held || v.follower == nil {
		return
	}
	if v.idle != nil {
		v.idle.Stop()
	}
	m := v.manager
	v.idle = time.AfterFunc(m.options.IdleTime, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		if v.readers == 0 && time.Since(v.stored.UsedAt) >= m.options.IdleTime {
			v.sleep()
			m.tidySoon()
		}
	})
}

func (v *view) touch() {
	v.stored.UsedAt, v.unmarked = time.Now(), true
}
