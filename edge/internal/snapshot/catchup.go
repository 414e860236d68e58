package snapshot

import (
	"cmp"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/store"
)

// Told describes a catch-up as one watcher gets it. A client that comes back with a version
// from First to Last has only a part of it, unless that version is Last and Closed is set.
type Told struct {
	// First and Last are the versions of its additions and changes, and To is the one that it leads to.
	First uint64 `json:"first"`
	Last  uint64 `json:"last"`
	To    uint64 `json:"to"`
	// Closed is false if there were deletions. A client that has Last from elsewhere may still lack one of them.
	Closed bool `json:"closed,omitempty"`
}

// sendCatchUp sends a catch-up so that only its last event resumes after it. The versions of its
// deletions are unknown, so they come first, under the version before it. Additions and changes follow
// under their own versions, and then the bookmark. Where a deletion can close it in place of that
// bookmark, one is held back and sent under the version after it.
func (w *Watcher) sendCatchUp(step *Step) error {
	var closing *store.Object
	var oldest, newest uint64
	err := w.each(step, func(c Change, e effect) error {
		if e.added || e.modified {
			oldest = cmp.Or(oldest, c.New.Version)
			newest = c.New.Version
		} else if e.removed {
			closing = c.Old
		}
		return nil
	})
	if err != nil || closing == nil && newest == 0 {
		return err
	}
	if newest != 0 {
		w.Announce(Told{First: oldest, Last: newest, To: step.To, Closed: closing == nil})
	}
	if newest == step.To || newest != 0 && w.Bookmarks {
		closing = nil
	}
	err = w.each(step, func(c Change, e effect) error {
		if !e.removed || c.Old == closing {
			return nil
		}
		return w.Send(Event{watch.Deleted, c.Old, step.From})
	})
	if err == nil {
		err = w.each(step, w.sendNew)
	}
	if err == nil && closing != nil {
		err = w.Send(Event{watch.Deleted, closing, step.To})
	}
	if err == nil && w.Bookmarks {
		err = w.Send(Event{Type: watch.Bookmark, Version: step.To})
	}
	return err
}
