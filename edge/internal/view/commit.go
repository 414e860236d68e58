package view

import (
	"errors"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
)

// update is a step of a view from one committed state to the next.
type update struct {
	version uint64
	changed overlay
	// entries is how watchers learn of it.
	entries []*entry
	// restored means that watchers cannot follow, and whole that the disk must be written anew.
	restored, whole bool
}

// commit writes an update, and only then shows it to readers.
func (f *follower) commit(u update) error {
	v, m := f.view, f.view.manager
	m.mu.Lock()
	before := v.stored
	onlyCheck := f.onlyCheck
	m.mu.Unlock()

	var objects []*record.Record
	if f.content != nil {
		objects = f.content.objects
	}
	c := store.Commit{View: before}
	next := &c.View
	next.Resource, next.Version, next.CurrentAt, next.Awake = f.resource, u.version, time.Now(), !onlyCheck
	fresh := f.content == nil || u.restored
	if fresh || len(u.entries) > 0 {
		next.Since = u.version
	}
	if u.restored {
		next.Rewound, next.Needs = before.Version, 0
	}
	for key, object := range u.changed {
		if i, found := record.Search(objects, key); found {
			next.Digest, next.Objects, next.Bytes = next.Digest.Minus(objects[i].Digest), next.Objects-1, next.Bytes-int64(objects[i].Size())
		}
		if object == nil {
			c.Delete = append(c.Delete, key)
			continue
		}
		next.Digest, next.Objects, next.Bytes = next.Digest.Plus(object.Digest), next.Objects+1, next.Bytes+int64(object.Size())
		c.Put = append(c.Put, object)
	}
	if err := m.reserve(v, next.Bytes-before.Bytes); err != nil {
		return err
	}

	err := store.ErrLost
	if !fresh && !u.whole {
		err = m.store.Commit(c)
	}
	if errors.Is(err, store.ErrLost) {
		c.Whole, c.Put, c.Delete = true, u.changed.onto(objects, false), nil
		err = m.store.Commit(c)
	}
	if err != nil {
		return err
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	if u.restored {
		m.noteRestore(v)
	}
	v.adopt(*next)
	if !fresh {
		f.content.publish(u.entries, u.changed, v.stored.Version)
		return nil
	}
	if f.content != nil {
		f.content.finish(ErrExpired)
	}
	if f.content = newContent(c.Put, u.version, u.version); v.follower == f {
		v.content = f.content
	}
	return nil
}

// adopt takes over what was committed, but for the marks that others may have changed meanwhile.
func (v *view) adopt(committed store.View) {
	if !v.removed {
		v.manager.bytes += committed.Bytes - v.stored.Bytes
	}
	if committed.Since == v.stored.Since && committed.Version != 0 {
		committed.Version = max(committed.Version, v.stored.Version)
	}
	v.stored.Description, v.stored.Version, v.stored.CurrentAt = committed.Description, committed.Version, committed.CurrentAt
	v.notify()
}

// noteRestore forgets the versions of the old history, and has the other views checked at once.
func (m *Manager) noteRestore(restored *view) {
	m.metrics.restores.Inc()
	restored.heard, restored.wanted, restored.stored.Needs, restored.stored.Version = 0, 0, 0, 0
	clear(m.written)
	for v := range m.all() {
		if v.follower == nil {
			v.checkAt = time.Time{}
		}
	}
}
