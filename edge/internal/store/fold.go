package store

import (
	"errors"
	"os"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
)

// openJournal puts the views where the journal has left them.
func (s *Store) openJournal() {
	d := s.disk
	entries, size, damaged := readJournal(d.path+journalSuffix, s.lastKey)
	if damaged {
		klog.ErrorS(nil, "The journal is damaged; some views go back to an earlier state until they catch up", "file", d.path+journalSuffix)
		s.corruptions.Inc()
	}
	d.journal = journal{path: d.path + journalSuffix, key: d.key, size: size, limit: min(d.logBytes, maxJournal), patched: sets.New[string]()}
	for _, entry := range entries {
		if v := s.Views.byID[entry.View]; v != nil {
			v.replay(entry)
		}
	}
	// Nothing tells how old it is.
	if info, err := os.Stat(d.journal.path); err == nil && info.Size() > 0 {
		d.journal.foldSoon()
	}
	// No entry may follow those that the next start cannot read.
	if s.lastKey.ID() != d.key.ID() && size > 0 {
		d.journal.size = maxJournal
	}
}

// fold moves what the journal has into the database, and empties it. The caller holds writing.
func (s *Store) fold() error {
	d := s.disk
	for _, v := range s.Views.All() {
		if v.ahead == nil {
			continue
		}
		if err := v.fold(); errors.Is(err, ErrLost) {
			// Its mirror finds that out with its next commit, or the resync does.
			v.lost.Store(true)
			v.caughtUp()
		} else if err != nil {
			return err
		}
	}
	if err := d.sync(); err != nil || d.unsynced {
		return err
	}
	if err := d.journal.empty(); err != nil {
		return err
	}
	d.deltas.release()
	return nil
}

func (v *View) fold() error {
	next := *v.Record()
	next.Stamp = newStamp()
	err := v.views.disk.write(housekeeping, func(t *tx) error {
		if v.lost.Load() {
			return ErrLost
		}
		if err := v.putAhead(t, func(string) bool { return false }); err != nil {
			return err
		}
		return t.putRecord(v.id, &next)
	})
	if err == nil {
		v.edit(func(r *Record) { r.Stamp = next.Stamp })
		v.caughtUp()
	}
	return err
}
