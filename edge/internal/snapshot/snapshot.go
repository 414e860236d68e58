// Package snapshot owns the states of a view in memory: the index of its objects, the log of
// its recent changes, and the cursors by which watchers follow that. It has no bodies.
//
// A Snapshot never changes. Whoever writes the view makes the next one and publishes it on
// a Feed, so a read is one pointer load and holds nobody up.
package snapshot

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/google/btree"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const treeDegree = 16

// Snapshot is one state of a view.
type Snapshot struct {
	Resource *protocol.Resource
	Version  uint64
	Digest   protocol.Digest
	// Bytes is the size of the bodies, and Memory that of the index.
	Bytes, Memory int64

	objects *btree.BTreeG[*store.Object]
	log     log

	// Set when it is published.
	line     *line
	replaced chan struct{}
}

// New returns a state without objects. quiet is all that is known of its history.
func New(resource *protocol.Resource, version uint64, quiet store.Quiet) *Snapshot {
	byKey := func(a, b *store.Object) bool { return a.Key < b.Key }
	// A tree's own list of spare nodes would be shared by its clones, and kept for nothing.
	objects := btree.NewWithFreeListG(treeDegree, byKey, btree.NewFreeListG[*store.Object](0))
	return &Snapshot{Resource: resource, Version: version, objects: objects, log: logOf(quiet)}
}

// Put adds an object to a snapshot that nobody else has seen yet.
func (s *Snapshot) Put(o *store.Object) {
	old, _ := s.objects.ReplaceOrInsert(o)
	s.uncount(old)
	s.Digest = s.Digest.Plus(o.Digest)
	s.Bytes += int64(o.Size)
	s.Memory += o.Memory()
}

func (s *Snapshot) uncount(o *store.Object) {
	if o != nil {
		s.Digest = s.Digest.Minus(o.Digest)
		s.Bytes -= int64(o.Size)
		s.Memory -= o.Memory()
	}
}

// Next returns the state after some steps, at a version. Only the view's one writer may call it.
func (s *Snapshot) Next(resource *protocol.Resource, version uint64, steps ...*Step) *Snapshot {
	next := *s
	next.Resource, next.Version = resource, version
	if len(steps) > 0 {
		next.objects = s.objects.Clone()
	}
	for _, step := range steps {
		for _, c := range step.Changes {
			if c.New != nil {
				next.Put(c.New)
				continue
			}
			old, _ := next.objects.Delete(c.Old)
			next.uncount(old)
		}
		next.log.add(step)
	}
	return &next
}

// Len counts the objects.
func (s *Snapshot) Len() int { return s.objects.Len() }

// Get returns nil for a key that the view lacks.
func (s *Snapshot) Get(key string) *store.Object {
	o, _ := s.objects.Get(&store.Object{Key: key})
	return o
}

// Overlay maps keys to objects that take the place of a snapshot's, or to nil for none.
type Overlay map[string]*store.Object

// Range is the keys with a prefix, from Start on.
type Range struct{ Prefix, Start string }

func (r Range) first() string { return max(r.Prefix, r.Start) }

// Objects returns those in a range, in key order, with an overlay over them. A nil snapshot has none.
func (s *Snapshot) Objects(within Range, over Overlay) iter.Seq[*store.Object] {
	overlaid := slices.Sorted(maps.Keys(over))
	overlaid = slices.DeleteFunc(overlaid, func(key string) bool {
		return over[key] == nil || key < within.first() || !strings.HasPrefix(key, within.Prefix)
	})
	return func(yield func(*store.Object) bool) {
		rest, more := overlaid, true
		yieldOverlaid := func(before *store.Object) {
			for more && len(rest) > 0 && (before == nil || rest[0] < before.Key) {
				more, rest = yield(over[rest[0]]), rest[1:]
			}
		}
		if s != nil {
			s.objects.AscendGreaterOrEqual(&store.Object{Key: within.first()}, func(o *store.Object) bool {
				if !strings.HasPrefix(o.Key, within.Prefix) {
					return false
				}
				yieldOverlaid(o)
				if _, hidden := over[o.Key]; more && !hidden {
					more = yield(o)
				}
				return more
			})
		}
		yieldOverlaid(nil)
	}
}

// Filter says whether an object is in a reader's scope. It may have to read the body for that.
type Filter func(*store.Object) (bool, error)

// Has is false for no object. A nil filter has every other.
func (f Filter) Has(o *store.Object) (bool, error) {
	if o == nil || f == nil {
		return o != nil, nil
	}
	return f(o)
}

// Select returns the objects that the filter has. It ends with the first error.
func (f Filter) Select(objects iter.Seq[*store.Object]) iter.Seq2[*store.Object, error] {
	return func(yield func(*store.Object, error) bool) {
		for o := range objects {
			has, err := f.Has(o)
			if (has || err != nil) && !yield(o, err) || err != nil {
				return
			}
		}
	}
}

// Change is one object's change. Old or New is nil where it was not in the view.
type Change struct{ Old, New *store.Object }

// Key is the object's.
func (c Change) Key() string { return cmp.Or(c.New, c.Old).Key }
