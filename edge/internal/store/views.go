package store

import (
	"database/sql"
	"encoding/json"
	"maps"
	"slices"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Views is the views on disk, and the room that they share.
type Views struct {
	// Fixed.
	disk   *disk
	bodies *Bodies
	space  *space

	mu     sync.Mutex
	byID   map[int64]*View
	lastID int64

	// undeleted are dropped views that are still on disk. The disk's writing guards it.
	undeleted []int64
	// aheadBytes is the JSON that only the journal has. The disk's writing guards it too.
	aheadBytes int64
}

func readRecords(c *connection, with codec) (records map[int64]*Record, damage, err error) {
	records = map[int64]*Record{}
	resources := map[uint64]*protocol.Resource{}
	damage, err = c.survivors("SELECT id, record FROM views", func(rows *sql.Rows) error {
		var id int64
		var sealed []byte
		if err := rows.Scan(&id, &sealed); err != nil {
			return err
		}
		text, err := with.key.Open(sealed, recordContext)
		r := &Record{}
		if err != nil || json.Unmarshal(text, r) != nil || r.Resource == nil {
			return seal.ErrDamaged
		}
		sum := r.Resource.Sum()
		if resources[sum] == nil {
			resources[sum] = r.Resource
		}
		r.Resource, records[id] = resources[sum], r
		return nil
	})
	return records, damage, err
}

func (all *Views) add(id int64, r *Record) *View {
	v := &View{views: all, id: id}
	v.record.Store(r)
	all.byID[id] = v
	all.lastID = max(all.lastID, id)
	all.space.count(&r.Content, 1)
	return v
}

// New returns a view that is not on disk yet.
func (all *Views) New(scope protocol.Scope, metadata bool) *View {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.add(all.lastID+1, &Record{Content: Content{Scope: scope, Metadata: metadata}})
}

// All returns the views, the newest last.
func (all *Views) All() []*View {
	all.mu.Lock()
	defer all.mu.Unlock()
	views := make([]*View, 0, len(all.byID))
	for _, id := range slices.Sorted(maps.Keys(all.byID)) {
		views = append(views, all.byID[id])
	}
	return views
}

// Used is what the disk budget counts.
func (all *Views) Used() int64 { return all.space.used(*all.disk.totals.Load(), claim{}) }

// Free is the room that no view has or is promised.
func (all *Views) Free() int64 { return all.space.budget - all.space.reserved.Load() - all.Used() }

// Fit returns a Shortage if the views take more than the budget, as after that was lowered.
func (all *Views) Fit() error {
	all.disk.writing.Lock()
	defer all.disk.writing.Unlock()
	return all.makeRoom(claim{})
}

// makeRoom deletes retired bodies before their time, until a claim fits. The caller holds writing.
func (all *Views) makeRoom(wish claim) error {
	for more := true; ; {
		shortage := all.space.check(*all.disk.totals.Load(), wish)
		if shortage == nil || !more {
			return shortage
		}
		var err error
		if more, err = all.bodies.sweep(0); err != nil {
			return err
		}
	}
}

// Drop removes views. If the disk does not allow that now, it is done when it does.
func (all *Views) Drop(views ...*View) {
	all.disk.writing.Lock()
	defer all.disk.writing.Unlock()
	for _, v := range views {
		if v.dropped.Swap(true) {
			continue
		}
		all.mu.Lock()
		delete(all.byID, v.id)
		all.mu.Unlock()
		v.release(v.reserved)
		v.Abandon()
		v.caughtUp()
		if all.disk.journal.size > 0 && v.journals() {
			all.disk.journal.foldSoon()
		}
		all.space.count(&v.Record().Content, -1)
		if v.Record().Version != 0 || v.staged > 0 {
			all.undeleted = append(all.undeleted, v.id)
		}
	}
	_ = all.deleteDropped() // the store's health reports it
}

func (all *Views) deleteDropped() error {
	if len(all.undeleted) == 0 {
		return nil
	}
	err := all.disk.write(housekeeping, func(t *tx) error {
		for _, id := range all.undeleted {
			if err := t.deleteView(id); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		all.undeleted = nil
	}
	return err
}

// SaveMarks stores the marks that have changed, of some views or of all, in one transaction.
func (all *Views) SaveMarks(views ...*View) error {
	all.disk.writing.Lock()
	defer all.disk.writing.Unlock()
	if len(views) == 0 {
		views = all.All()
	}
	saved := map[*View]*Record{}
	for _, v := range views {
		if v.Record().Version != 0 && !v.dropped.Load() && v.unsaved.Swap(false) {
			r := *v.Record()
			// Further ahead, a view that still misses a write would only keep those inside it from answering.
			if r.Heard >= r.Needs() {
				r.reach(max(r.Version, r.Heard))
			}
			if !v.saveToJournal(&r) {
				r.Stamp = newStamp()
				saved[v] = &r
			}
		}
	}
	if len(saved) == 0 {
		return nil
	}
	err := all.disk.write(housekeeping, func(t *tx) error {
		for v, r := range saved {
			if v.lost.Load() {
				continue
			}
			if err := v.putAhead(t, func(string) bool { return false }); err != nil {
				return err
			}
			if err := t.putRecord(v.id, r); err != nil {
				return err
			}
		}
		return nil
	})
	for v, r := range saved {
		if err != nil {
			v.unsaved.Store(true)
			continue
		}
		v.edit(func(now *Record) {
			now.reach(r.Version)
			now.Stamp = r.Stamp
		})
		v.caughtUp()
	}
	return err
}
