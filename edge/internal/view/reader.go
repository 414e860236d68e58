package view

import (
	"context"
	"time"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Reader reads one scope from the view that contains it, and keeps that view awake.
type Reader struct {
	Resource *protocol.Resource

	view     *view
	content  *content
	selector *selector.Selector
	matcher  *selector.Matcher
}

// State is a scope's objects at one version.
type State struct {
	Version uint64
	objects []*record.Record
	matcher *selector.Matcher
}

// From returns the objects whose key is at least start, in key order.
func (s State) From(start string) []*record.Record {
	i, _ := record.Search(s.objects, start)
	var selected []*record.Record
	for _, r := range s.objects[i:] {
		if r.In(s.matcher) {
			selected = append(selected, r)
		}
	}
	return selected
}

// Close lets the view go idle.
func (r *Reader) Close() { r.view.manager.release(r.view) }

func (r *Reader) lock() (unlock func()) {
	r.view.manager.mu.Lock()
	return r.view.manager.mu.Unlock
}

// Version returns the view's position.
func (r *Reader) Version() uint64 {
	defer r.lock()()
	return r.content.version
}

// State returns the present.
func (r *Reader) State() State {
	defer r.lock()()
	return r.present()
}

func (r *Reader) present() State {
	name, namespace := r.selector.Exact(selector.NameField), r.selector.Exact(selector.NamespaceField)
	if name == "" || r.Resource.Namespaced && namespace == "" {
		return State{r.content.version, r.content.lend(), r.matcher}
	}
	// One object is not worth the copy that lending would cause.
	state := State{Version: r.content.version, matcher: r.matcher}
	if object := r.content.get(record.Key(namespace, name)); object != nil {
		state.objects = []*record.Record{object}
	}
	return state
}

// StateAt returns an earlier state, if the history leads back to it.
func (r *Reader) StateAt(version uint64) (State, bool) {
	unlock := r.lock()
	earlier, ok := r.content.undo(version)
	state := r.present()
	unlock()
	if state.Version = version; len(earlier) > 0 {
		state.objects = earlier.onto(state.objects, false)
	}
	return state, ok
}

// Follow returns the present, and a cursor for all that comes after it.
func (r *Reader) Follow() (State, *Cursor) {
	defer r.lock()()
	return r.present(), r.cursor(r.content.next(), r.content.version)
}

// Resume returns a cursor for all that comes after a version, which may lie in the future.
func (r *Reader) Resume(version uint64) (*Cursor, error) {
	defer r.lock()()
	if version > r.content.version && version <= r.view.stored.Rewound {
		return nil, ErrExpired
	}
	i, err := r.content.locate(version)
	if err != nil {
		return nil, err
	}
	return r.cursor(r.content.first+uint64(i), version), nil //nolint:gosec // an index
}

func (r *Reader) cursor(next, version uint64) *Cursor {
	c := &Cursor{reader: r, next: next, version: version}
	r.content.cursors[c] = struct{}{}
	return c
}

// Stale says whether the view may trail the cluster by more than the link's
// delay, and when it was last known not to.
func (r *Reader) Stale() (currentAt time.Time, stale bool) {
	defer r.lock()()
	return r.view.currency()
}

// Reach waits for the view to be at a version or past it. Online it gives up as
// soon as the cloud has said that it is not that far either.
func (r *Reader) Reach(ctx context.Context, version uint64) bool {
	v := r.view
	defer r.lock()()
	if r.content.version >= version {
		return true
	}
	v.wanted = max(v.wanted, version)
	reports := v.reports
	v.poke()
	_ = v.await(ctx, func() bool { return r.content.version >= version || v.reports != reports || r.content.end != nil }) // the result tells
	return r.content.version >= version
}
