package catalog

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// refreshTimeout bounds the refresh of one dormant view.
const refreshTimeout = 10 * time.Minute

// life is where a view is between being made and being removed.
type life int

const (
	// dormant has no mirror.
	dormant life = iota
	// refreshing has a mirror that stops when it has caught up.
	refreshing
	// awake has a mirror that follows.
	awake
	removed
)

// view is the catalog's entry for one scope and form.
type view struct {
	// Fixed.
	catalog  *Catalog
	scope    *selector.Selector
	metadata bool
	replica  *mirror.Replica
	// configured says that it is one of Options.Held.
	configured bool
	// markedBefore says that it missed writes when the node started. A mark is saved when it is made, so its version may have been higher.
	markedBefore bool

	// checkAt is when its next resync is due, in Unix nanoseconds.
	checkAt atomic.Int64
	// askedForLatest says that a read without a version has waited for it.
	askedForLatest atomic.Bool

	mu sync.Mutex
	use
	idle *time.Timer
}

// use is what a view's lock guards. Others work on a copy.
type use struct {
	life   life
	mirror *mirror.Mirror
	demand demand
	wokeAt time.Time
	// readers counts all open readers, guests too.
	readers int
	// problem is why its last mirror stopped, if that gave up.
	problem error
}

func (c *Catalog) newView(scope *selector.Selector, disk *store.View) *view {
	v := &view{catalog: c, scope: scope, metadata: disk.Record().Metadata, replica: mirror.NewReplica(c.shared, scope, disk)}
	for _, held := range c.options.Held {
		v.configured = v.configured || v.is(held, false)
	}
	v.markedBefore = len(disk.Record().Missed) > 0
	v.postponeCheck()
	return v
}

func (v *view) is(scope *selector.Selector, metadata bool) bool {
	return v.metadata == metadata && v.scope.Scope() == scope.Scope()
}

// needsPresent says that the view must not take the state of a cloud which lags, and cannot name a floor.
func (v *view) needsPresent() bool {
	if v.stored() {
		return v.markedBefore && len(v.record().Missed) > 0
	}
	return v.askedForLatest.Load() || v.catalog.unheld.needsPresent(v.scope.GVR().GroupResource())
}

func (v *view) postponeCheck() {
	period := v.catalog.options.ResyncPeriod
	v.checkAt.Store(time.Now().Add(period + rand.N(period)).UnixNano()) //nolint:gosec // jitter
}

func (v *view) peek() use {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.use
}

func (u use) live() bool { return u.life == awake && u.mirror.Status().Phase == mirror.Live }

// join counts a reader, and says whether the view is still there. Any but a guest finds it awake, or fails.
func (v *view) join(n need, q *Query) (leave func(), joined bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.life == removed || n != guest && v.life != awake {
		return nil, false
	}
	v.readers++
	v.replica.Disk.Mark(func(marks *store.Marks) { marks.UsedAt = time.Now() })
	m := v.mirror
	if n != guest {
		v.demand.join(n, q.Caller, v.live(), m.Status().Bytes)
		v.demand.page = max(v.demand.page, q.Page)
	}
	return func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.readers--
		v.replica.Disk.Mark(func(marks *store.Marks) { marks.UsedAt = time.Now() })
		if n != guest && v.mirror == m {
			v.demand.leave(n, m.Status().Bytes)
			v.startIdling()
		}
	}, true
}

// wake has the view followed, for a need that may have no reader. The caller has checked the limits. It holds mu.
func (v *view) wake(caller string, pending need) {
	if caller != "" && v.life != awake {
		v.replica.Disk.Mark(func(marks *store.Marks) { marks.Waker = caller })
	}
	switch v.life {
	case awake, removed:
		return
	case refreshing:
		v.mirror.Follow()
	case dormant:
		v.start(&keeper{view: v, mirror: mirror.New(v.replica, true)})
	}
	v.life, v.wokeAt, v.problem = awake, time.Now(), nil
	v.demand = demand{opener: caller, neededAt: time.Now(), pending: pending}
	v.replica.Disk.Mark(func(marks *store.Marks) { marks.Awake = true })
	v.startIdling()
}

// refresh has a dormant view catch up once, to a version or beyond and within an allowance. It returns whatever mirror the view then has.
func (v *view) refresh(version uint64, allowance int64, charged bool) *mirror.Mirror {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.life == dormant {
		m := mirror.New(v.replica, false)
		m.Require(version)
		v.life, v.problem = refreshing, nil
		v.start(&keeper{view: v, mirror: m, allowance: allowance, charged: charged})
	}
	return v.mirror
}

func (v *view) start(k *keeper) {
	c, m := v.catalog, k.mirror
	v.mirror = m
	started := c.mirrors.Go(func() {
		if k.allowance > 0 {
			defer time.AfterFunc(refreshTimeout, func() { v.endRefresh(m) }).Stop()
		}
		m.Run(c.mirrors.Context(), &cloud{view: v, mirror: m}, k)
	})
	if !started {
		// With the context over, that only marks it as stopped.
		m.Run(c.mirrors.Context(), nil, nil)
	}
}

func (v *view) endRefresh(m *mirror.Mirror) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.life == refreshing && v.mirror == m {
		v.sleep()
	}
}

// sleep stops the mirror. The caller holds mu.
func (v *view) sleep() {
	if v.idle != nil {
		v.idle.Stop()
	}
	if v.mirror == nil {
		return
	}
	v.mirror.Stop()
	v.life, v.mirror, v.demand = dormant, nil, demand{}
	if v.catalog.mirrors.Context().Err() == nil {
		v.replica.Disk.Mark(func(marks *store.Marks) { marks.Awake = false })
	}
}

// sleepIfUnneeded says whether the view is asleep now.
func (v *view) sleepIfUnneeded(since time.Duration) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.life == awake && !v.held() && !v.demand.needed() && time.Since(v.demand.neededAt) >= since {
		v.sleep()
	}
	return v.life != awake
}

func (v *view) startIdling() {
	idleTime := v.catalog.options.IdleTime
	switch {
	case v.held() || v.demand.needed():
	case v.idle == nil:
		v.idle = time.AfterFunc(idleTime, v.idled)
	default:
		v.idle.Reset(idleTime)
	}
}

// idled spares a view whose catch-up a guest waits for. On a link that takes longer than the idle time, that would never end.
func (v *view) idled() {
	v.mu.Lock()
	awaited := v.life == awake && v.demand.pending != guest && v.readers > 0
	if awaited {
		v.startIdling()
	}
	v.mu.Unlock()
	if !awaited {
		v.sleepIfUnneeded(v.catalog.options.IdleTime)
	}
}

// remove takes the view out of the catalog if its use allows that, and says whether it did. The caller drops it from the disk.
func (v *view) remove(why error, allowed func(use) bool) bool {
	v.mu.Lock()
	if v.life == removed || !allowed(v.use) {
		v.mu.Unlock()
		return false
	}
	v.sleep()
	v.life = removed
	v.catalog.index.remove(v)
	v.mu.Unlock()
	v.replica.Discard(why)
	return true
}

func whatever(use) bool { return true }
