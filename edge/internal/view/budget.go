package view

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"k8s.io/klog/v2"
)

// ErrOverBudget means that a view does not fit on the node.
var ErrOverBudget = errors.New("the view does not fit the node's --disk-budget")

var errOversize = fmt.Errorf("%w: it is larger than all of it", ErrOverBudget)

func sortByVersion(views []*view) {
	slices.SortFunc(views, func(a, b *view) int { return cmp.Compare(b.stored.Version, a.stored.Version) })
}

// reserve makes room for a view to grow, by evicting the views that were read longest ago.
func (m *Manager) reserve(growing *view, bytes int64) error {
	m.mu.Lock()
	var evicted []*view
	var err error
	if over := m.bytes + bytes - m.options.DiskBudget; over > 0 && (bytes > 0 || growing == nil || !growing.ready()) {
		var freed int64
		if evicted, freed = m.evictable(growing, over); freed < over && growing != nil {
			evicted, err = nil, fmt.Errorf("%w: views in use leave %d of its %d bytes, and %d more are needed",
				ErrOverBudget, max(m.options.DiskBudget-m.bytes+freed, 0), m.options.DiskBudget, bytes)
		}
	}
	for _, v := range evicted {
		klog.V(1).InfoS("Evicting a view", "scope", v.selector.String(), "bytes", v.stored.Bytes)
		m.metrics.evictions.Inc()
	}
	ids := m.removeAll(evicted)
	m.mu.Unlock()
	if len(ids) > 0 {
		m.store.Drop(ids...)
	}
	return err
}

// removeAll returns the IDs that the caller must drop from the store.
func (m *Manager) removeAll(views []*view) (ids []int64) {
	for _, v := range views {
		ids = append(ids, v.stored.ID)
		m.remove(v)
	}
	return ids
}

// evictable picks dormant views before idle ones, and never one that is being read.
func (m *Manager) evictable(growing *view, bytes int64) (picked []*view, freed int64) {
	spare := func(v *view) bool { return v != growing && v.ready() && v.readers == 0 && !v.held }
	everything := slices.Collect(m.all())
	slices.SortFunc(everything, func(a, b *view) int {
		if (a.follower == nil) != (b.follower == nil) {
			if a.follower == nil {
				return -1
			}
			return 1
		}
		return a.stored.UsedAt.Compare(b.stored.UsedAt)
	})
	taken := map[*view]bool{}
	for _, candidate := range everything {
		if freed >= bytes {
			break
		}
		if taken[candidate] || !spare(candidate) {
			continue
		}
		group := withOlder(candidate, everything, taken)
		if slices.ContainsFunc(group, func(v *view) bool { return v != growing && !spare(v) }) {
			continue
		}
		for _, v := range group {
			if v != growing {
				taken[v], picked, freed = true, append(picked, v), freed+v.size()
			}
		}
	}
	return picked, freed
}

// withOlder returns a view and those that must go with it: any that could answer
// in its place with an older state.
func withOlder(v *view, everything []*view, gone map[*view]bool) []*view {
	group := []*view{v}
	for i := 0; i < len(group); i++ {
		for _, other := range everything {
			if !gone[other] && other.ready() && !other.live && other.stored.Version < group[i].stored.Since &&
				other.selector.Overlaps(group[i].selector) && !slices.Contains(group, other) {
				group = append(group, other)
			}
		}
	}
	return group
}
