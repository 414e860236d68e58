package store

import (
	"context"
	"database/sql"
	"time"
)

const retryEvery = 2 * time.Second

// Kind names one of the small tables.
type Kind string

// The small tables. Their values are JSON.
const (
	Documents Kind = "document"
	Callers   Kind = "caller"
	Rights    Kind = "right"
	Node      Kind = "node"
)

type entryKey struct {
	kind Kind
	key  string
}

func (s *Store) readEntries() error {
	return s.each("SELECT kind, key, value FROM entries", func(rows *sql.Rows) error {
		var key entryKey
		var value []byte
		err := rows.Scan(&key.kind, &key.key, &value)
		s.entries[key] = value
		return err
	})
}

// Entries returns a small table.
func (s *Store) Entries(kind Kind) map[string][]byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	table := map[string][]byte{}
	for key, value := range s.entries {
		if key.kind == kind {
			table[key.key] = value
		}
	}
	return table
}

// Save changes entries of a small table; nil deletes one. If the disk does not
// allow that now, it is done when it does.
func (s *Store) Save(kind Kind, changes map[string][]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, value := range changes {
		key := entryKey{kind, name}
		if delete(s.entries, key); value != nil {
			s.entries[key] = value
		}
		s.unsaved[key] = struct{}{}
	}
	s.flush()
}

// Run repeats the housekeeping that failed, until ctx ends.
func (s *Store) Run(ctx context.Context) error {
	retry := time.NewTicker(retryEvery)
	defer retry.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-retry.C:
			s.mu.Lock()
			s.flush()
			s.mu.Unlock()
		}
	}
}

// flush reports a failure through Health.
func (s *Store) flush() {
	if len(s.unsaved) == 0 && len(s.undropped) == 0 {
		s.note(housekeeping, nil)
		return
	}
	err := s.write(housekeeping, func(db *database) (err error) {
		for key := range s.unsaved {
			if value := s.entries[key]; value != nil {
				_, err = db.exec("REPLACE INTO entries VALUES (?, ?, ?)", string(key.kind), []byte(key.key), value)
			} else {
				_, err = db.exec("DELETE FROM entries WHERE kind = ? AND key = ?", string(key.kind), []byte(key.key))
			}
			if err != nil {
				return err
			}
		}
		return s.dropViews(db)
	})
	if err != nil {
		return
	}
	if len(s.undropped) > 0 {
		defer func() { s.note(housekeeping, s.recovering(s.db.compact())) }()
	}
	s.undropped = nil
	clear(s.unsaved)
}

func (s *Store) dropViews(db *database) error {
	for _, id := range s.undropped {
		for _, query := range []string{"DELETE FROM objects WHERE view = ?", "DELETE FROM views WHERE id = ?"} {
			if _, err := db.exec(query, id); err != nil {
				return err
			}
		}
	}
	return nil
}
