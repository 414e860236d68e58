package catalog

import (
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// evictor takes views off the disk and out of memory.
type evictor struct {
	index     *index
	unheld    *unheld
	disk      *store.Views
	online    func() bool
	evictions prometheus.Counter
	// evicting keeps two views that lack room from each evicting for both.
	evicting sync.Mutex
}

// drop removes those of the views whose use allows it, and returns how many that was.
func (e *evictor) drop(why error, allowed func(use) bool, views ...*view) int {
	var disks []*store.View
	for _, v := range views {
		if v.stored() {
			e.unheld.note(v.scope.GVR().GroupResource())
		}
		if v.remove(why, allowed) {
			e.raiseFloors(v)
			disks = append(disks, v.replica.Disk)
		}
	}
	if len(disks) > 0 {
		e.disk.Drop(disks...)
	}
	return len(disks)
}

func unused(u use) bool { return u.readers == 0 && u.life != awake }

// forgetIfEmpty removes a view that never got its first state, and that nobody is fetching.
func (e *evictor) forgetIfEmpty(v *view) {
	if !v.held() && !v.stored() {
		e.drop(mirror.ErrAsleep, func(u use) bool { return u.life == dormant && !v.stored() }, v)
	}
}

// giveUp removes a view that has outgrown its room. Its watchers go on at the apiserver.
func (e *evictor) giveUp(v *view) {
	evicted := e.drop(mirror.ErrAsleep, unused, e.older(v)...)
	e.markOlder(v)
	evicted += e.drop(mirror.ErrAsleep, whatever, v)
	e.evictions.Add(float64(evicted))
}

// leastUsed returns the stored views, the dormant ones first, and each kind by when it was read.
func (e *evictor) leastUsed() []*view {
	type entry struct {
		view   *view
		awake  bool
		record *store.Record
	}
	var entries []entry
	for _, v := range e.index.all() {
		if v.stored() {
			entries = append(entries, entry{v, v.peek().life == awake, v.record()})
		}
	}
	slices.SortFunc(entries, func(a, b entry) int {
		switch {
		case a.awake == b.awake:
			return a.record.UsedAt.Compare(b.record.UsedAt)
		case a.awake:
			return 1
		}
		return -1
	})
	views := make([]*view, len(entries))
	for i, e := range entries {
		views[i] = e.view
	}
	return views
}

// pick returns the least used views that together free so much disk, or nil. With 0 bytes it takes one.
func (e *evictor) pick(bytes int64, growing *view, allowed func(*view, use) bool) []*view {
	const leastPerView = 1 << 10
	spare := func(v *view) bool { return !v.held() && allowed(v, v.peek()) }
	var picked []*view
	var gain int64
	taken := sets.New(growing)
	for _, candidate := range e.leastUsed() {
		if taken.Has(candidate) || !spare(candidate) {
			continue
		}
		group := slices.DeleteFunc(append(e.older(candidate), candidate), taken.Has)
		if slices.ContainsFunc(group, func(v *view) bool { return !spare(v) }) {
			continue
		}
		for _, v := range group {
			taken.Insert(v)
			picked = append(picked, v)
			gain += v.record().Bytes + leastPerView
		}
		if gain >= bytes && bytes > 0 {
			gain = e.gainOf(picked, gain)
		}
		if gain >= bytes {
			return picked
		}
	}
	return nil
}

// gainOf corrects an estimate for the bodies that other views share.
func (e *evictor) gainOf(views []*view, estimate int64) int64 {
	disks := make([]*store.View, len(views))
	for i, v := range views {
		disks[i] = v.replica.Disk
	}
	gain, err := e.disk.Gain(disks...)
	if err != nil {
		return estimate
	}
	return gain
}

// evict frees about so much disk, or nothing if there is not that much to free. With 0 bytes it takes one view.
func (e *evictor) evict(bytes int64, growing *view, allowed func(*view, use) bool) bool {
	e.evicting.Lock()
	defer e.evicting.Unlock()
	picked := e.pick(bytes, growing, allowed)
	evicted := 0
	for _, v := range picked {
		klog.V(1).InfoS("Evicting a view", "scope", v.scope.String(), "bytes", v.record().Bytes)
		e.markOlder(v)
		evicted += e.drop(mirror.ErrAsleep, func(u use) bool { return allowed(v, u) }, v)
	}
	e.evictions.Add(float64(evicted))
	return evicted > 0
}

func anyUnused(_ *view, u use) bool { return unused(u) }

// makeRoomInIndex says whether there is room for one more view. What is worth least goes first, and offline nothing else does.
func (e *evictor) makeRoomInIndex(scope *selector.Selector, caller string, essential bool) bool {
	worthless := func(v *view, u use) bool {
		return (unused(u) || u.idleFor(caller)) && (v.record().Objects == 0 || bulky(v.scope))
	}
	ordinary := func(_ *view, u use) bool {
		return !bulky(scope) && e.online() && (unused(u) || u.idleFor(caller) || essential)
	}
	for !e.index.hasRoomFor(scope) {
		if !e.evict(0, nil, worthless) && !e.evict(0, nil, ordinary) {
			return false
		}
	}
	return true
}
