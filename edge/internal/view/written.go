package view

import (
	"context"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// writeWait is how long a write's answer waits for the views that it touched.
const writeWait = 5 * time.Second

// Written returns when no read can miss a write that the apiserver has made: each
// view that it touched has committed it, or is marked on disk as behind.
func (m *Manager) Written(ctx context.Context, writes []protocol.Written) error {
	m.mu.Lock()
	var touched []*view
	for _, w := range writes {
		touched = append(touched, m.touchedBy(w)...)
	}
	// None of them may go dormant while it catches up.
	for _, v := range touched {
		v.readers++
	}
	guarded, done := m.uplink.Guard(ctx, 0)
	defer done()
	limited, cancel := context.WithTimeout(guarded, writeWait)
	defer cancel()
	var behind []*view
	for _, v := range touched {
		_ = v.await(limited, func() bool { return !v.behind() || v.follower == nil || v.problem != nil }) // what is still behind is marked
		if v.behind() {
			behind, v.wanted = append(behind, v), max(v.wanted, v.stored.Needs)
			v.poke()
		} else {
			v.stored.Needs = 0
		}
		v.readers--
		v.startIdling()
	}
	m.mu.Unlock()
	if behind == nil {
		return nil
	}
	return m.mark(behind)
}

func (m *Manager) touchedBy(w protocol.Written) (touched []*view) {
	scope, err := selector.Parse(w.Scope)
	if err != nil {
		return nil
	}
	resource := scope.GVR().GroupResource()
	m.written[resource] = max(m.written[resource], w.Version)
	for key, views := range m.views {
		if key.gvr.GroupResource() != resource {
			continue
		}
		for _, v := range views {
			if !v.selector.Overlaps(scope.InVersion(key.gvr.Version)) {
				continue
			}
			v.stored.Needs, v.unmarked = max(v.stored.Needs, w.Version), true
			// A dormant view catches up now: were the link lost first, it could not be served at all.
			if v.follower == nil && v.ready() && m.freshest(Query{Scope: v.selector}) == v && len(m.awake) < m.options.MaxViews {
				v.touch()
				v.wake(false)
				v.startIdling()
			}
			if v.ready() {
				touched = append(touched, v)
			}
		}
	}
	return touched
}
