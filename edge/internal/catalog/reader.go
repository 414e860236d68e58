package catalog

import (
	"cmp"
	"context"
	"errors"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Reader reads one scope from a view that contains it.
type Reader struct {
	Resource *protocol.Resource
	// Range and Filter pick the scope's objects from among the view's.
	Range  snapshot.Range
	Filter snapshot.Filter

	view  *view
	scope *selector.Selector
	// first is the snapshot that the reader began at. If fixed, it sees no later one.
	first *snapshot.Snapshot
	fixed bool
	// mirror is the one that follows the view, or nil. own is that of the scope's own view, if the reader has waited for it.
	mirror, own *mirror.Mirror
	leave       func()
	closers     []func()
}

// newReader calls leave if it fails.
func newReader(v *view, q *Query, leave func()) (*Reader, error) {
	r := &Reader{view: v, scope: q.Scope, leave: leave}
	s, done, err := v.replica.Open(q.Scope, v.catalog.evictor.roomFor(v))
	if err == nil {
		r.first, r.Resource, r.closers = s, s.Resource, append(r.closers, done)
		r.Range = rangeOf(q.Scope, s.Resource)
		r.Filter, err = v.filter(q.Scope, s.Resource)
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	// A mirror that is there after the snapshot was taken will end its line when it stops.
	if u := v.peek(); u.life == awake && v.replica.Loaded() == s.Latest() {
		r.mirror = u.mirror
	}
	return r, nil
}

// Close lets the view go idle.
func (r *Reader) Close() {
	for _, done := range r.closers {
		done()
	}
	r.leave()
	r.leave, r.closers = func() {}, nil
}

func (r *Reader) fix() { r.first, r.fixed = r.Snapshot(), true }

// Snapshot returns the present.
func (r *Reader) Snapshot() *snapshot.Snapshot {
	if !r.fixed {
		r.first = r.first.Latest()
	}
	return r.first
}

// Release lets go of the snapshot, for a watch that has its cursor.
func (r *Reader) Release() { r.first = nil }

// Followed says that changes will come, or else an end. A watcher on any other view must look for a better one.
func (r *Reader) Followed() bool { return r.mirror != nil }

// Unsynced returns the cloud's word that it cannot keep the scope current, or nil.
func (r *Reader) Unsynced() *protocol.Unsynced {
	m := cmp.Or(r.own, r.mirror)
	if m == nil {
		return nil
	}
	s := m.Status()
	// Such a refusal says as much, though not whether a watch would fare better at the apiserver.
	if protocol.Unavailable.Is(s.Problem) || protocol.TooMany.Is(s.Problem) {
		return &protocol.Unsynced{Cause: s.Problem.Error(), Brief: true}
	}
	return s.Unsynced()
}

// Age must be asked before the snapshot that it is to describe.
func (r *Reader) Age() Age { return r.view.age() }

// Rewound says that a version may belong to the history before a restore.
func (r *Reader) Rewound(version uint64) bool {
	return version > r.Snapshot().Version && version <= r.view.record().Rewound
}

// Reach waits for the view to be at a version or past it. Online it gives up as
// soon as the cloud has said that it is not that far either.
func (r *Reader) Reach(ctx context.Context, version uint64) bool {
	reached := func() bool { return r.Snapshot().Version >= version }
	if reached() || r.mirror == nil || r.fixed {
		return reached()
	}
	reports := r.mirror.Status().Reports
	r.mirror.Want(version)
	r.mirror.Await(ctx, func(s *mirror.Status) bool { return reached() || s.Reports != reports })
	return reached()
}

// Failed hears why an object could not be read. If the view still has that object, the disk is damaged.
func (r *Reader) Failed(o *store.Object, err error) {
	if s := r.view.replica.Loaded(); errors.Is(err, store.ErrGone) && (s == nil || s.Get(o.Key) == o) {
		r.view.suspect()
	}
}

// Verified says that all the view's bodies have been read or written since it was loaded.
func (r *Reader) Verified() bool { return r.view.replica.Verified() }

// NoteVerified is for a reader that has read every body of its snapshot.
func (r *Reader) NoteVerified() {
	if r.view.replica.Loaded() == r.first {
		r.view.replica.NoteVerified()
	}
}

// seed returns the scope's state, for another view to start from.
func (r *Reader) seed() (*mirror.Seed, error) {
	age, stored := r.Age(), r.view.record()
	seed := &mirror.Seed{Metadata: stored.Metadata, Resource: r.Resource, CurrentAt: age.CurrentAt, Epoch: stored.Epoch, Rewound: stored.Rewound, Missed: r.view.missed(r.scope)}
	s := r.Snapshot()
	seed.Version, seed.Quiet = s.Version, s.Quiet(r.Filter)
	for o, err := range r.Filter.Select(s.Objects(r.Range, nil)) {
		if err != nil {
			return nil, err
		}
		seed.Objects = append(seed.Objects, o)
	}
	return seed, nil
}

// seedFor returns what the view has of a scope, or nil. Unlike a read, that does not count as a use.
func (v *view) seedFor(scope *selector.Selector) *mirror.Seed {
	reader, err := newReader(v, &Query{Scope: scope}, func() {})
	if err != nil {
		return nil
	}
	defer reader.Close()
	seed, _ := reader.seed() // the cloud has it too
	return seed
}

// suspect has a view whose disk has failed a read compared and repaired, when the link allows.
func (v *view) suspect() {
	if m := v.refresh(0, unlimited, false); m != nil {
		m.Verify()
	}
}
