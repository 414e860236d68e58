package view

import (
	"cmp"
	"maps"
	"slices"
	"sort"

	"github.com/metarelay/metarelay/internal/record"
)

const (
	// A view's history keeps this much for watches that have yet to start.
	keptEntries = 4096
	keptBytes   = 4 << 20
	// It keeps up to this much for an open watch that is behind, and the latest catch-up besides.
	maxEntries = 32768
	maxBytes   = 64 << 20
)

// Change is one object's change. Old or New is nil where it was not in the view.
type Change struct {
	Old, New *record.Record
	Version  uint64
}

func (c Change) key() string { return cmp.Or(c.New, c.Old).Key }

// entry leads from one position to another: by one event, or by a catch-up's batch.
type entry struct {
	from, to uint64
	changes  []Change
	// batch says that the events between from and to are unknown.
	batch bool
	// told says that a watcher may have seen versions inside this batch.
	told bool
}

func (e *entry) size() (bytes int) {
	for _, c := range e.changes {
		bytes += c.Old.Size()
	}
	return bytes
}

// content is what an awake view has in memory. It is guarded by the manager's mutex.
type content struct {
	version uint64
	// objects are in key order. Once lent to a reader, the slice is copied before it changes.
	objects []*record.Record
	lent    bool

	// history has everything after floor. Its entries are numbered from first.
	floor   uint64
	history []*entry
	first   uint64
	bytes   int
	// lastBatch is the number of the latest batch, and lastBatchBytes its size while it is kept.
	lastBatch      uint64
	lastBatchBytes int

	cursors map[*Cursor]struct{}
	// grown is closed when there is something new for the cursors.
	grown chan struct{}
	// end is why the content will not change again.
	end error
}

func newContent(objects []*record.Record, floor, version uint64) *content {
	return &content{objects: objects, floor: floor, version: version, cursors: map[*Cursor]struct{}{}, grown: make(chan struct{})}
}

func (c *content) next() uint64 { return c.first + uint64(len(c.history)) }

func (c *content) get(key string) *record.Record {
	if i, found := record.Search(c.objects, key); found {
		return c.objects[i]
	}
	return nil
}

func (c *content) lend() []*record.Record {
	c.lent = true
	return c.objects
}

// publish applies committed entries, whose net effect is overlay.
func (c *content) publish(entries []*entry, changed overlay, version uint64) {
	if len(changed) > 0 {
		c.objects, c.lent = changed.onto(c.objects, !c.lent), false
	}
	for _, e := range entries {
		if e.batch && len(e.changes) > 0 {
			c.lastBatch, c.lastBatchBytes = c.next(), e.size()
		}
		c.history = append(c.history, e)
		c.bytes += e.size()
	}
	c.version = version
	c.trim()
	c.wake()
}

func (c *content) wake() {
	close(c.grown)
	c.grown = make(chan struct{})
}

func (c *content) finish(why error) {
	if c.end == nil {
		c.end = why
		c.wake()
	}
}

func (c *content) trim() {
	over := func(entries, bytes int) bool { return len(c.history) > entries || c.bytes-c.lastBatchBytes > bytes }
	if !over(keptEntries, keptBytes) {
		return
	}
	needed := c.next() - 1
	for cursor := range c.cursors {
		if cursor.next >= c.first {
			needed = min(needed, cursor.next)
		}
	}
	for over(maxEntries, maxBytes) || c.first < needed && over(keptEntries, keptBytes) {
		if c.first == c.lastBatch {
			c.lastBatchBytes = 0
		}
		c.floor = c.history[0].to
		c.bytes -= c.history[0].size()
		c.history[0], c.history = nil, c.history[1:]
		c.first++
	}
}

// locate returns the index of the first entry after a version, if the history
// knows all that follows it. Otherwise it returns why not.
func (c *content) locate(version uint64) (int, error) {
	if version < c.floor {
		return 0, ErrUncovered
	}
	i := sort.Search(len(c.history), func(i int) bool { return c.history[i].to > version })
	if i < len(c.history) {
		return i, c.history[i].resumable(version)
	}
	return i, nil
}

func (e *entry) resumable(version uint64) error {
	switch {
	case !e.batch || version <= e.from || version >= e.to:
		return nil
	case e.told:
		return ErrExpired
	}
	return ErrUncovered
}

// undo returns what turns the present objects into those of an earlier version.
func (c *content) undo(version uint64) (overlay, bool) {
	i, err := c.locate(version)
	if err != nil || version > c.version {
		return nil, false
	}
	earlier := overlay{}
	for _, e := range slices.Backward(c.history[i:]) {
		for _, change := range slices.Backward(e.changes) {
			earlier[change.key()] = change.Old
		}
	}
	return earlier, true
}

// overlay maps keys to their new records, or to nil for a deletion.
type overlay map[string]*record.Record

// onto returns sorted objects with the overlay applied, in place if that is allowed and cheap.
func (o overlay) onto(objects []*record.Record, inPlace bool) []*record.Record {
	const few = 8
	if inPlace && len(o) <= few {
		for key, r := range o {
			switch i, found := record.Search(objects, key); {
			case found && r != nil:
				objects[i] = r
			case found:
				objects = slices.Delete(objects, i, i+1)
			case r != nil:
				objects = slices.Insert(objects, i, r)
			}
		}
		return objects
	}
	merged := make([]*record.Record, 0, len(objects)+len(o))
	for _, key := range slices.Sorted(maps.Keys(o)) {
		i, found := record.Search(objects, key)
		merged, objects = append(merged, objects[:i]...), objects[i:]
		if found {
			objects = objects[1:]
		}
		if o[key] != nil {
			merged = append(merged, o[key])
		}
	}
	return append(merged, objects...)
}

// batchOf orders a catch-up's changes for watchers: deletions first, under the
// version before it, then the rest by version.
func batchOf(changes []Change, from, to uint64) *entry {
	for i, c := range changes {
		if changes[i].Version = from; c.New != nil {
			changes[i].Version = c.New.Version
		}
	}
	slices.SortFunc(changes, func(a, b Change) int {
		return cmp.Or(cmp.Compare(a.Version, b.Version), cmp.Compare(a.key(), b.key()))
	})
	return &entry{from: from, to: to, changes: changes, batch: true}
}
