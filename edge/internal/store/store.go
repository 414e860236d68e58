// Package store owns the node's database: each body once, which view has which, the views'
// positions, and a few small tables. It encrypts, keeps to the disk budget, and erases what
// is deleted. It survives a failing disk and a damaged file, and says so through Health.
package store

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/seal"
)

const (
	// upkeepEvery bounds what a power cut takes and, with retiredFor, how long deleted content stays.
	upkeepEvery = 15 * time.Second
	// retryEvery takes its place while writes fail.
	retryEvery = 3 * time.Second
)

// Options are a store's settings.
type Options struct {
	Path string
	Key  seal.Key
	// Budget bounds the JSON of all bodies together.
	Budget   int64
	Memory   *memory.Budget
	Registry prometheus.Registerer
	// Committed is called after each transaction, before the next can begin.
	Committed func()
}

// Store is the database.
type Store struct {
	// Fixed.
	Views  *Views
	Bodies *Bodies
	*entries
	disk        *disk
	corruptions prometheus.Counter
	rebuilt     chan struct{}
	// syncWanted has the upkeep done at the next tick.
	syncWanted atomic.Bool

	// leftovers says that an earlier process has left loose bodies.
	leftovers bool
	// lastKey is the one that the earlier process had.
	lastKey seal.Key
}

// Open opens the database. It makes, migrates or encrypts it if need be.
func Open(options Options) (*Store, error) {
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(options.Registry).NewCounter(prometheus.CounterOpts{Name: "metarelay_edge_store_" + name + "_total", Help: help})
	}
	d := &disk{
		codec: codec{options.Key}, path: options.Path, logBytes: min(max(options.Budget/8, 64<<10), 4<<20), opened: time.Now(), committed: options.Committed,
		commits: counter("commits", "Transactions committed."), failures: counter("failures", "Transactions that failed."),
		health: health{failing: map[int64]error{}}, deltas: newDeltas(options.Memory.Retired),
	}
	bodies := &Bodies{disk: d, cache: newCache(options.Memory), retired: newRetired(options.Memory.Retired)}
	s := &Store{
		Views:  &Views{disk: d, bodies: bodies, space: &space{budget: options.Budget}, byID: map[int64]*View{}},
		Bodies: bodies, entries: &entries{disk: d, unsaved: sets.New[entryKey]()}, disk: d,
		corruptions: counter("corruptions", "Corrupt databases and journals that were replaced."), rebuilt: make(chan struct{}, 1),
	}
	d.rebuild = s.rebuild
	if err := s.open(); err != nil {
		s.Close()
		return nil, fmt.Errorf("cannot open the database %s: %w", options.Path, err)
	}
	d.writing.Lock()
	defer d.writing.Unlock()
	_ = s.retireLeftovers() // Health reports it, and the upkeep tries again
	if s.lastKey.ID() != d.key.ID() && d.journal.due() {
		_ = s.fold() // likewise
	}
	return s, nil
}

// Close closes the database.
func (s *Store) Close() { s.disk.close() }

// Rebuilt signals that the database was corrupt and has been replaced, so that views may be lost.
func (s *Store) Rebuilt() <-chan struct{} { return s.rebuilt }

// Health returns an error while some write keeps failing.
func (s *Store) Health() error {
	_, err := s.disk.health.problem()
	return err
}

// FailingFor says for how long some write has kept failing.
func (s *Store) FailingFor() time.Duration {
	since, err := s.disk.health.problem()
	if err == nil {
		return 0
	}
	return time.Since(since)
}

// Run does the upkeep until ctx ends.
func (s *Store) Run(ctx context.Context) error {
	tick := time.NewTicker(retryEvery)
	defer tick.Stop()
	for ticks := time.Duration(1); ; ticks++ {
		select {
		case <-ctx.Done():
			s.Upkeep(0)
			return nil
		case <-tick.C:
		}
		due := ticks%(upkeepEvery/retryEvery) == 0
		if due {
			s.Bodies.cache.age()
		}
		if s.syncWanted.Swap(false) || due || s.foldDue() || s.Health() != nil {
			s.Upkeep(retiredFor)
		}
	}
}

func (s *Store) foldDue() bool {
	s.disk.writing.Lock()
	defer s.disk.writing.Unlock()
	return s.disk.journal.due()
}

// SyncSoon makes what has been committed survive a power cut, without the usual wait.
func (s *Store) SyncSoon() { s.syncWanted.Store(true) }

// Upkeep repeats the writes that failed, folds the journal if that is due,
// erases the bodies that have been retired for so long, and syncs. With 0, it leaves nothing that has been replaced.
func (s *Store) Upkeep(retiredFor time.Duration) {
	d := s.disk
	once := func(step func() error) func() (bool, error) {
		return func() (bool, error) { return false, step() }
	}
	fold := func() error {
		if d.journal.due() || retiredFor == 0 && d.journal.size > 0 {
			return s.fold()
		}
		return nil
	}
	var failure error
	for _, step := range []func() (more bool, err error){
		once(s.mend), once(s.flush), once(s.Views.deleteDropped), once(s.retireLeftovers),
		// Syncing first keeps a long sweep from delaying it.
		once(d.sync), once(fold), once(d.journal.sync),
		func() (bool, error) { return s.Bodies.sweep(retiredFor) },
		func() (bool, error) { return d.shrink(max(s.Views.space.budget/16, 128<<10)) },
		once(d.sync),
	} {
		// Views get their turns between the transactions.
		for more := true; more; {
			var err error
			d.writing.Lock()
			more, err = step()
			d.writing.Unlock()
			if failure == nil {
				failure = err
			}
		}
	}
	if failure != nil && !errors.Is(failure, ErrWrite) {
		failure = fmt.Errorf("%w: %w", ErrWrite, failure)
	}
	d.health.note(upkeep, failure)
	d.health.note(housekeeping, nil)
}

// mend takes up a file that has become writable, and rebuilds a damaged one.
func (s *Store) mend() error {
	d := s.disk
	if d.closed {
		return errClosed
	}
	if d.file == nil || d.file.readOnly {
		if !writable(d.path) {
			return errReadOnly
		}
		if err := d.reopen(func() error { return nil }); err != nil {
			return err
		}
	}
	if damage := d.damage.Load(); damage != nil {
		return s.rebuild(*damage, false)
	}
	return nil
}

func (s *Store) retireLeftovers() error {
	if !s.leftovers {
		return nil
	}
	err := s.disk.write(housekeeping, func(t *tx) error {
		_, err := t.exec("UPDATE OR REPLACE loose SET staged_by = 0, retired_by = 0, at = 0")
		return err
	})
	s.leftovers = err != nil
	return err
}
