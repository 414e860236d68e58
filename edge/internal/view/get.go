package view

import (
	"context"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/selector"
)

// OpenName is Open for one name. A view with a selector cannot tell that a name
// is absent, but it can answer for an object that it has.
func (m *Manager) OpenName(ctx context.Context, q Query) (*Reader, error) {
	for _, v := range m.selecting(q) {
		if reader := m.borrow(ctx, v, q); reader != nil {
			return reader, nil
		}
	}
	return m.Open(ctx, q)
}

// selecting returns the views that may have the object and are fresher than any that contains it, freshest first.
func (m *Manager) selecting(q Query) []*view {
	m.mu.Lock()
	defer m.mu.Unlock()
	var floor uint64
	if containing := m.freshest(q); containing != nil {
		if floor = containing.stored.Version; containing.live {
			return nil
		}
	}
	var views []*view
	for _, v := range m.near(q.Scope) {
		if v.stored.Version > floor && !v.behind() && v.selector.Overlaps(q.Scope) && (v.live || !m.uplink.Promising()) {
			views = append(views, v)
		}
	}
	sortByVersion(views)
	return views
}

func (m *Manager) borrow(ctx context.Context, v *view, q Query) *Reader {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v.removed || v.follower == nil && m.makeRoom(q.Caller) != nil {
		return nil
	}
	v.wake(false)
	v.readers++
	if m.awaitServable(ctx, v) == nil {
		if reader, err := v.reader(q.Scope); err == nil {
			// The answer is fixed now, since the object may leave the view at any moment.
			if state := reader.present(); len(state.objects) == 1 && m.remember(v, q.Scope, state) {
				reader.content = newContent(state.objects, state.Version, state.Version)
				return reader
			}
		}
	}
	v.leave()
	return nil
}

// remember stores a borrowed answer as a dormant view of its name. Otherwise the
// next get, after the object has left the lender, could find only an older one.
// It lets go of the mutex while it writes.
func (m *Manager) remember(lender *view, name *selector.Selector, state State) bool {
	object, v := state.objects[0], m.obtain(name)
	if v.ready() && v.stored.Digest == object.Digest {
		return true
	}
	// If the name's own view is busy or fresher, it answers.
	if v.follower != nil || v.stored.Version >= state.Version || !v.writing.TryLock() {
		return false
	}
	defer v.writing.Unlock()
	next := v.stored
	next.Description = store.Description{
		Scope: name.Scope(), Resource: lender.stored.Resource, Digest: object.Digest, Objects: 1, Bytes: int64(object.Size()), Since: state.Version,
	}
	next.Version, next.UsedAt, next.Awake = state.Version, time.Now(), false
	// The lender has every write so far, though its position may not show it.
	needed := next.Needs
	next.Needs = 0
	next.CurrentAt, _ = lender.currency()
	m.mu.Unlock()
	err := m.store.Commit(store.Commit{View: next, Whole: true, Put: []*record.Record{object}})
	m.store.Abandon(next.ID)
	m.mu.Lock()
	if err == nil {
		if v.adopt(next); v.stored.Needs == needed {
			v.stored.Needs = 0
		} else {
			m.mu.Unlock()
			_ = m.mark([]*view{v}) // the store's health reports it
			m.mu.Lock()
		}
	} else if !v.ready() && v.follower == nil {
		m.remove(v)
	}
	// Even on a full disk, the node serves what it has.
	return true
}
