// Package store keeps the node's views, and its small tables, in SQLite. It
// survives a failing disk and a corrupt file, and says so through Health.
package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/klog/v2"
)

// Store is the database. Its methods take turns.
type Store struct {
	// Fixed.
	path                           string
	committed                      func()
	emptied                        chan struct{}
	commits, failures, corruptions prometheus.Counter

	mu      sync.Mutex
	db      *database // nil while no new file could be made
	entries map[entryKey][]byte
	// Housekeeping that has not been written yet.
	unsaved   map[entryKey]struct{}
	undropped []int64

	healthMu sync.Mutex
	// failing holds the last error of each writer whose last write failed: a view's ID, or housekeeping.
	failing map[int64]error
}

const housekeeping = 0

// Open opens or makes the database, and returns the views in it. A corrupt one is set aside.
// committed is called after each transaction, before the next can begin.
func Open(path string, registry prometheus.Registerer, committed func()) (*Store, []View, error) {
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(registry).NewCounter(prometheus.CounterOpts{Name: "metarelay_edge_store_" + name + "_total", Help: help})
	}
	s := &Store{
		path: path, committed: committed, emptied: make(chan struct{}, 1), entries: map[entryKey][]byte{}, unsaved: map[entryKey]struct{}{}, failing: map[int64]error{},
		commits:     counter("commits", "Transactions committed."),
		failures:    counter("failures", "Transactions that failed."),
		corruptions: counter("corruptions", "Corrupt databases that were set aside."),
	}
	views, err := s.start()
	if corrupt(err) {
		clear(s.entries)
		if err = s.setAside(err); err == nil {
			views, err = s.start()
		}
	}
	if err != nil {
		s.Close()
		return nil, nil, fmt.Errorf("cannot open the database %s: %w", path, err)
	}
	return s, views, nil
}

func (s *Store) start() (views []View, err error) {
	if s.db, err = openDatabase(s.path); err != nil {
		return nil, err
	}
	if err := s.readEntries(); err != nil {
		return nil, err
	}
	return s.readViews()
}

// Close closes the database.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closeDatabase()
}

func (s *Store) closeDatabase() {
	if s.db != nil {
		if err := s.db.close(); err != nil {
			klog.ErrorS(err, "Cannot close the database cleanly; nothing committed is lost")
		}
		s.db = nil
	}
}

// Emptied signals that the database was corrupt and has been replaced by an empty one.
func (s *Store) Emptied() <-chan struct{} { return s.emptied }

// Health returns an error while some write keeps failing.
func (s *Store) Health() error {
	s.healthMu.Lock()
	defer s.healthMu.Unlock()
	for _, err := range s.failing {
		return err
	}
	return nil
}

// Abandon says that a view's failed write will not be tried again.
func (s *Store) Abandon(view int64) { s.note(view, nil) }

func (s *Store) note(writer int64, err error) {
	s.healthMu.Lock()
	defer s.healthMu.Unlock()
	wasHealthy := len(s.failing) == 0
	if delete(s.failing, writer); err != nil {
		s.failing[writer] = err
	}
	if healthy := len(s.failing) == 0; wasHealthy && !healthy {
		klog.ErrorS(err, "The node serves what it has, and will catch up when it can write again")
	} else if healthy && !wasHealthy {
		klog.InfoS("No write to the database is failing any more")
	}
}

// ErrWrite marks a write that the disk did not take.
var ErrWrite = errors.New("cannot write to the node's database")

// write runs one transaction. The caller holds mu.
func (s *Store) write(writer int64, statements func(*database) error) error {
	var err error
	if s.db == nil {
		s.db, err = openDatabase(s.path)
	}
	if err == nil {
		err = s.recovering(s.db.transact(statements))
	}
	switch {
	case err == nil:
		s.commits.Inc()
		s.committed()
	case errors.Is(err, ErrLost):
		return err
	default:
		s.failures.Inc()
		err = fmt.Errorf("%w: %w", ErrWrite, err)
	}
	s.note(writer, err)
	return err
}

// recovering replaces the database if err says that it is corrupt.
func (s *Store) recovering(err error) error {
	if !corrupt(err) {
		return err
	}
	if err := s.setAside(err); err != nil {
		return err
	}
	for key := range s.entries {
		s.unsaved[key] = struct{}{}
	}
	select {
	case s.emptied <- struct{}{}:
	default:
	}
	return ErrLost
}

// each calls scan for each row of a query. The caller holds mu.
func (s *Store) each(query string, scan func(*sql.Rows) error, args ...any) error {
	if s.db == nil {
		return ErrLost
	}
	rows, err := s.db.conn.QueryContext(context.Background(), query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}
