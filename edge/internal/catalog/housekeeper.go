package catalog

import (
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	tidyEvery = 5 * time.Second
	// saveEvery is how often the positions of quiet views are committed, all in one transaction.
	saveEvery = 10 * time.Minute
	// unloadAfter is how long a dormant view stays in memory after its last reader.
	unloadAfter = time.Minute
)

// housekeeper does what no read and no mirror does.
type housekeeper struct {
	*Catalog
	// compared is, for each view in memory, the version up to which the dormant views have been compared with it.
	compared map[*view]uint64
}

func (h *housekeeper) run(ctx context.Context) error {
	h.fitBudget()
	h.wakeHeld()
	tidying, saving := time.NewTicker(tidyEvery), time.NewTicker(saveEvery)
	defer tidying.Stop()
	defer saving.Stop()
	// Views that were awake wake again with the link. Before that, loading them would only delay the first reads.
	wasAwake := slices.DeleteFunc(h.index.all(), func(v *view) bool { return !v.record().Awake })
	idled := time.After(h.options.IdleTime)
	for {
		link, linkChanged := h.options.Uplink.State()
		if link.Online() {
			h.resume(wasAwake, h.options.MaxViews)
			wasAwake = nil
		}
		select {
		case <-ctx.Done():
			return nil
		case <-linkChanged:
		case <-idled:
			h.resume(wasAwake, 0)
			wasAwake = nil
		case <-tidying.C:
			h.wakeHeld()
			h.shedOutdated()
			h.unloadIdle()
			h.trimLogs()
		case <-saving.C:
			h.saveMarks()
		case <-h.options.Grants.Shrunk():
			h.dropRevoked()
		case <-h.options.Store.Rebuilt():
			h.verifyAll()
		}
	}
}

// resume wakes so many of the views that were awake, and lets the rest be dormant.
func (h *housekeeper) resume(views []*view, most int) {
	for i, v := range views {
		if i < most && h.wake(v, "", guest) == nil {
			continue
		}
		v.mu.Lock()
		v.replica.Disk.Mark(func(marks *store.Marks) { marks.Awake = v.life == awake })
		v.mu.Unlock()
	}
}

// fitBudget is for a budget that has been lowered.
func (h *housekeeper) fitBudget() {
	for {
		_, short := errors.AsType[*store.Shortage](h.options.Store.Views.Fit())
		if !short || !h.evictor.evict(0, nil, anyUnused) {
			return
		}
	}
}

func (h *housekeeper) wakeHeld() {
	for _, scope := range h.options.Held {
		if v, err := h.obtain(scope, false, ""); err == nil && h.declined.find(&Query{Scope: scope}, full) == nil {
			_ = h.wake(v, "", full) // no limit holds for it
		}
	}
	for _, v := range h.pinnedViews() {
		if h.declined.find(&Query{Scope: v.scope, Metadata: v.metadata}, full) == nil {
			_ = h.wake(v, "", full) // likewise
		}
	}
}

func (h *housekeeper) unloadIdle() {
	for _, v := range h.index.all() {
		if u := v.peek(); v.replica.Loaded() != nil && u.life == dormant && u.readers == 0 && time.Since(v.record().UsedAt).Abs() > unloadAfter {
			v.replica.Unload()
		}
	}
}

// trimLogs is for logs that were too young to be trimmed at their last commit.
func (h *housekeeper) trimLogs() {
	if logs := h.options.Memory.Logs; logs.Used() <= logs.Limit {
		return
	}
	for _, v := range h.index.all() {
		if u := v.peek(); u.mirror != nil {
			u.mirror.Relabel()
		} else if u.readers == 0 {
			v.replica.Unload()
		}
	}
}

func (h *housekeeper) saveMarks() {
	var live []*mirror.Mirror
	for _, v := range h.index.all() {
		if u := v.peek(); u.live() {
			live = append(live, u.mirror)
			currentAt := u.mirror.CurrentAt()
			v.replica.Disk.Mark(func(marks *store.Marks) { marks.CurrentAt = currentAt })
		}
	}
	_ = h.options.Store.Views.SaveMarks() // the store's health reports it
	for _, m := range live {
		m.Relabel()
	}
}

func (h *housekeeper) verifyAll() {
	for _, v := range h.index.all() {
		if m := v.peek().mirror; m != nil {
			m.Verify()
		} else {
			v.checkAt.Store(0)
		}
	}
}

func (h *housekeeper) dropRevoked() {
	revoked := h.options.Grants.Revoked()
	for _, v := range h.index.all() {
		if v.pinned() && revoked.Has(v.scope.GVR()) && !h.worthPinning(v.scope, v.metadata) {
			v.unpin()
		}
		if v.stored() && revoked.Has(v.scope.GVR()) && !h.options.Grants.Touches(v.scope) {
			h.dropUnreadable(v)
		}
	}
	h.wakeHeld()
}

func (c *Catalog) dropUnreadable(v *view) {
	klog.InfoS("Removing a view that nobody on this node may read any more", "scope", v.scope.String())
	c.evictor.drop(snapshot.ErrExpired, whatever, v)
}

// shedOutdated keeps dormant views from holding on to what another view has seen go. One that lies inside
// that view follows it at no cost. For Secrets, any other is refreshed, within the budget for that.
func (h *housekeeper) shedOutdated() {
	compared := map[*view]uint64{}
	for _, newer := range h.index.all() {
		s := newer.replica.Loaded()
		if s == nil {
			continue
		}
		compared[newer] = newer.record().Since
		if compared[newer] == h.compared[newer] {
			continue
		}
		for _, v := range h.index.overlapping(newer.scope, false) {
			if v.record().Objects > 0 && v.rank().compare(newer.rank()) < 0 && v.peek().life == dormant {
				h.shed(v, newer, s)
			}
		}
	}
	h.compared = compared
}

func (h *housekeeper) shed(v, newer *view, present *snapshot.Snapshot) {
	inside := newer.serves(v.scope, v.metadata)
	if !inside && v.scope.GVR().Resource != "secrets" {
		return
	}
	held := v.seedFor(newer.scope)
	outdated := held != nil && slices.ContainsFunc(held.Objects, func(o *store.Object) bool {
		now := present.Get(o.Key)
		return now == nil || now.Version != o.Version
	})
	switch {
	case !outdated:
	case inside:
		if seed := newer.seedFor(v.scope); seed != nil {
			_, _ = v.replica.TryAdopt(seed, h.evictor.roomFor(v)) // the resync makes up for a failure
		}
	default:
		v.checkAt.Store(0)
	}
}
