package snapshot

import (
	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/store"
)

// Told describes a catch-up as one watcher gets it. A client that comes back with a version
// between From and To has only a part of it, unless that version is Last.
type Told struct {
	From uint64 `json:"from"`
	To   uint64 `json:"to"`
	// Last is 0 if there were deletions. A client that has that version from elsewhere may still lack one of them.
	Last uint64 `json:"last,omitempty"`
}

// sendCatchUp sends a catch-up so that only its last event resumes after it. The versions of its
// deletions are unknown, so they come first, under the version before it. Additions and changes follow
// under their own versions, and then the bookmark. Where a deletion can close it in place of that
// bookmark, one is held back and sent under the version after it.
func (w *Watcher) sendCatchUp(step *Step) error {
	var closing *store.Object
	var newest uint64
	err := w.each(step, func(c Change, e effect) error {
		if e.added || e.modified {
			newest = c.New.Version
		} else if e.removed {
			closing = c.Old
		}
		return nil
	})
	if err != nil || closing == nil && newest == 0 {
		return err
	}
	switch {
	case newest != 0 && closing == nil:
		w.Announce(Told{From: step.From, To: step.To, Last: newest})
	case newest != 0:
		w.Announce(Told{From: step.From, To: step.To})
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
