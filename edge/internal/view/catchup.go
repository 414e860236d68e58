package view

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// held returns the committed objects with the staged ones over them.
func (r *receiver) held() []*record.Record {
	var committed []*record.Record
	if r.content != nil {
		committed = r.content.objects
	}
	return r.staged.onto(committed, false)
}

func (r *receiver) onSnapshot(s *protocol.Snapshot) error {
	if err := r.flush(); err != nil {
		return err
	}
	if r.staged == nil || !s.Compare {
		r.unstage()
		r.staged = overlay{}
	}
	r.differing = true
	if s.Compare {
		r.stream.Send(record.Want(r.held(), s.Runs))
	}
	m := r.view.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	r.staging = true
	return nil
}

func (r *receiver) onChunk(chunk *protocol.Chunk) error {
	if !r.differing {
		return errors.New("the cloud sent a chunk outside a snapshot")
	}
	m := r.view.manager
	for _, json := range chunk.Objects {
		object, err := record.Parse(json)
		if err != nil {
			return err
		}
		grown := int64(object.Size() - r.staged[object.Key].Size())
		r.stagedBytes += grown
		m.stagedBytes.Add(grown)
		r.staged[object.Key] = object
	}
	// What all views have staged is bounded together, as it is in memory.
	own := r.stagedBytes
	if m.stagedBytes.Load() <= m.options.DiskBudget {
		return nil
	}
	if r.unstage(); own > m.options.DiskBudget {
		return errOversize
	}
	return fmt.Errorf("%w beside the other views that are arriving", ErrOverBudget)
}

func (f *follower) unstage() {
	f.view.manager.stagedBytes.Add(-f.stagedBytes)
	f.staged, f.stagedBytes = nil, 0
}

func (r *receiver) onCommit(c *protocol.Commit) error {
	if err := r.flush(); err != nil {
		return err
	}
	if r.resource == nil || c.Version == 0 {
		return errors.New("the cloud sent a state without a description or a version")
	}
	if !r.differing {
		r.unstage()
		r.staged = overlay{}
	}
	drop := sets.New(c.Drop...)
	for _, object := range r.held() {
		if drop.Has(object.Digest.Hash()) {
			r.staged[object.Key] = nil
		}
	}
	if r.differing = false; record.Digest(r.held()) != c.Digest {
		r.unstage()
		return r.diverged("a catch-up gives another digest than the cloud's")
	}
	err := r.commitStaged(c.Version)
	if err == nil {
		r.unstage()
		r.floor = 0
	}
	return err
}

func (r *receiver) commitStaged(version uint64) error {
	u := update{changed: r.staged, version: version, restored: version < r.floor}
	if r.content == nil {
		return r.commit(u)
	}
	m := r.view.manager
	m.mu.Lock()
	from, behind := r.content.version, r.view.behind()
	m.mu.Unlock()
	u.restored = u.restored || version < from
	var changes []Change
	for key, object := range r.staged {
		old := r.content.get(key)
		if old == object || old != nil && object != nil && old.Digest == object.Digest {
			delete(r.staged, key)
			continue
		}
		changes = append(changes, Change{Old: old, New: object})
		// On one history, the view would have had this version of the object already.
		u.restored = u.restored || version == from || object != nil && object.Version <= from
	}
	switch {
	case u.restored:
		klog.InfoS("The cluster's history is not the one that a view followed, as after a restore; its watchers must list again",
			"scope", r.view.selector.String(), "had", from, "has", version)
	case len(changes) == 0 && r.once && !behind && r.resource == r.view.stored.Resource:
		r.skipped = version
		return nil
	case version > from:
		u.entries = []*entry{batchOf(changes, from, version)}
	}
	return r.commit(u)
}
