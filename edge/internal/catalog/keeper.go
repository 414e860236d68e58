package catalog

import (
	"errors"
	"maps"
	"slices"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// keeper is the catalog as one mirror sees it. Only that mirror's goroutine calls it.
type keeper struct {
	view   *view
	mirror *mirror.Mirror
	// allowance holds while the view is only refreshed. charged says that the refresh budget pays for that.
	allowance int64
	charged   bool

	failures int
	logged   string
}

// room lets a refresh take nothing from other views.
func (k *keeper) room() mirror.Room {
	if k.view.peek().life == refreshing {
		return mirror.MemoryOnly{Room: k.view.catalog.evictor.roomFor(k.view)}
	}
	return k.view.catalog.evictor.roomFor(k.view)
}

func (k *keeper) FreeDisk(bytes int64) bool   { return k.room().FreeDisk(bytes) }
func (k *keeper) FreeMemory(bytes int64) bool { return k.room().FreeMemory(bytes) }
func (k *keeper) FreeDiskSpace() int64        { return k.view.catalog.options.Store.Views.Free() }
func (k *keeper) Epoch() uint64               { return k.view.catalog.floors.presentEpoch() }
func (k *keeper) TakeTurn() mirror.Turn       { return k.view.catalog.turns.take(k.view) }
func (k *keeper) Repaired()                   { k.view.catalog.metrics.repairs.Inc() }

func (k *keeper) Whole() *mirror.Seed {
	if wider := k.view.widerAndFurther(); wider != nil {
		return wider.seedFor(k.view.scope)
	}
	return nil
}

// widerAndFurther returns the furthest view that contains this one, if that is further than this.
func (v *view) widerAndFurther() (best *view) {
	furthest := v.rank()
	for _, other := range v.catalog.index.near(v.scope) {
		if other != v && other.stored() && other.rank().compare(furthest) > 0 && other.serves(v.scope, v.metadata) {
			best, furthest = other, other.rank()
		}
	}
	return best
}

func (k *keeper) Parts() *mirror.Seed {
	v := k.view
	isNew := v.replica.Loaded() == nil
	if isNew && !v.wide() {
		return nil
	}
	newest := snapshot.Overlay{}
	for _, other := range v.catalog.index.overlapping(v.scope, false) {
		if other == v || other.record().Objects == 0 || other.metadata != v.metadata {
			continue
		}
		// A few changes are not worth loading a view.
		if !isNew && (other.replica.Loaded() == nil || other.rank().compare(v.rank()) <= 0) {
			continue
		}
		seed := other.seedFor(v.scope)
		for i := 0; seed != nil && i < len(seed.Objects); i++ {
			if o := seed.Objects[i]; newest[o.Key] == nil || newest[o.Key].Version < o.Version {
				newest[o.Key] = o
			}
		}
	}
	if len(newest) == 0 {
		return nil
	}
	return &mirror.Seed{Objects: slices.Collect(maps.Values(newest))}
}

func (k *keeper) Floor() (floor uint64) {
	v, c := k.view, k.view.catalog
	floor = v.record().Floor
	if !v.stored() {
		floor = c.floors.of(v.scope.GVR().GroupResource())
	}
	for _, other := range c.index.near(v.scope) {
		if further := other.rank(); further.epoch == k.Epoch() && further.version > floor && other.serves(v.scope, v.metadata) {
			floor = further.version
		}
	}
	return floor
}

func (k *keeper) Allowance(objects uint64) int64 {
	v := k.view
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case v.held() || v.mirror != k.mirror:
		return unlimited
	case v.life == refreshing:
		return k.allowance
	}
	return v.demand.allowance(objects, v.record().Bytes)
}

// Restored begins a new epoch, unless another view has, and has the other views checked at once.
func (k *keeper) Restored() {
	v, c := k.view, k.view.catalog
	c.metrics.restores.Inc()
	epoch := v.record().Epoch
	if !v.stored() {
		epoch = k.Epoch()
	}
	if c.floors.begin(epoch + 1) {
		for _, other := range c.index.all() {
			other.checkAt.Store(0)
		}
	}
}

func (k *keeper) Changed(s *mirror.Status) {
	v := k.view
	// A failure may have been mended in the same batch of frames.
	if s.Failures != k.failures && s.Problem != nil {
		k.failed(s)
	}
	k.failures = s.Failures
	if s.Phase == mirror.Stopped {
		k.stopped(s)
	}
	if s.Phase != mirror.Live {
		return
	}
	v.catalog.declined.forget(v)
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.mirror == k.mirror {
		v.demand.caughtUp(s.Bytes)
	}
}

func (k *keeper) failed(s *mirror.Status) {
	v, problem := k.view, s.Problem
	if problem.Error() != k.logged {
		k.logged = problem.Error()
		verbosity := klog.Level(1)
		if v.held() { // it may have no reader to tell
			verbosity = 0
		}
		klog.V(verbosity).InfoS("A view cannot catch up", "scope", v.scope.String(), "cause", problem.Error())
	}
	switch {
	case protocol.CloudForbidden.Is(problem):
		v.replica.EndWatches(problem)
	case s.Unsynced() != nil && !s.Unsynced().Brief:
		v.replica.EndWatches(mirror.ErrAsleep)
	case protocol.GrantRefused.Is(problem), errors.Is(problem, store.ErrWrite) && v.catalog.options.Store.FailingFor() > diskGrace:
		v.replica.EndWatches(mirror.ErrAsleep)
	}
}

func (k *keeper) stopped(s *mirror.Status) {
	v, c := k.view, k.view.catalog
	v.mu.Lock()
	gaveUp, wasAwake := v.mirror == k.mirror && s.Problem != nil, v.life == awake
	// A view that nobody wanted any more has only gone to sleep.
	if wasAwake && errors.Is(s.Problem, mirror.ErrCostly) && v.demand.pending == guest {
		gaveUp = false
	}
	if gaveUp {
		v.problem = s.Problem
	}
	if gaveUp && wasAwake {
		c.declined.note(v, s, v.demand)
	}
	if v.mirror == k.mirror {
		v.sleep()
	}
	v.mu.Unlock()
	if !s.Follow && k.charged {
		c.refreshes.spend(s.Bytes)
	}
	switch refusal, _ := errors.AsType[*protocol.Refusal](s.Problem); {
	case !gaveUp || !v.stored():
	case protocol.NotFound.Is(s.Problem) || protocol.Unsupported.Is(s.Problem):
		k.discard(refusal)
	case wasAwake && mirror.OverBudget(s.Problem) && v.replica.Loaded() != nil:
		// Its reads are forwarded from now on, so what it has would be older than what the node has answered.
		c.evictor.giveUp(v)
	}
	v.replica.EndWatches(mirror.ErrAsleep)
	c.evictor.forgetIfEmpty(v)
}

// discard drops the view of a resource that is gone, or that can no longer be relayed.
func (k *keeper) discard(refusal *protocol.Refusal) {
	v, why := k.view, snapshot.ErrExpired
	stored := v.record()
	if refusal.Reason == protocol.NotFound && stored.Objects == 0 {
		why = mirror.ErrClosed
	}
	v.catalog.evictor.drop(why, whatever, v)
	if refusal.Deleted && stored.Resource.Custom {
		// The objects went with their CRD, though the node did not see them go.
		v.replica.Vanish()
	}
	v.replica.EndWatches(why)
}
