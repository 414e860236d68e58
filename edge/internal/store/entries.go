package store

import (
	"database/sql"
	"encoding/json"
	"maps"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Kind names one of the small tables.
type Kind string

// The small tables. Their values are JSON, but for the tokens.
const (
	Documents   Kind = "document"
	Callers     Kind = "caller"
	Rights      Kind = "right"
	Node        Kind = "node"
	CatchUps    Kind = "catch-up"
	Unheld      Kind = "unheld"
	IssuerReads Kind = "issuer-read"
	// These are used only with a kubelet behind the edge.
	PodReports Kind = "pod-report"
	PodTokens  Kind = "pod-token"
	Events     Kind = "event"
)

type entryKey struct {
	kind Kind
	key  string
}

// storedEntry is sealed as a whole, since a key may say as much as its value.
type storedEntry struct {
	Key   []byte `json:"key"`
	Value []byte `json:"value"`
}

// entries is the small tables, which are all in memory too.
type entries struct {
	disk *disk

	mu      sync.Mutex
	values  map[entryKey][]byte
	unsaved sets.Set[entryKey]
}

func readEntries(c *connection, with codec) (values map[entryKey][]byte, damage, err error) {
	values = map[entryKey][]byte{}
	damage, err = c.survivors("SELECT kind, value FROM entries", func(rows *sql.Rows) error {
		var kind Kind
		var sealed []byte
		if err := rows.Scan(&kind, &sealed); err != nil {
			return err
		}
		text, err := with.key.Open(sealed, []byte(kind))
		if err != nil {
			return err
		}
		var e storedEntry
		if err := json.Unmarshal(text, &e); err != nil {
			return err
		}
		values[entryKey{kind, string(e.Key)}] = e.Value
		return nil
	})
	return values, damage, err
}

// putEntry deletes the entry if value is nil.
func (t *tx) putEntry(key entryKey, value []byte) error {
	name := t.key.Name([]byte(key.key))
	if value == nil {
		_, err := t.exec("DELETE FROM entries WHERE kind = ? AND key = ?", string(key.kind), name)
		return err
	}
	text, err := json.Marshal(storedEntry{[]byte(key.key), value})
	if err == nil {
		_, err = t.exec("REPLACE INTO entries VALUES (?, ?, ?)", string(key.kind), name, t.key.Seal(text, []byte(key.kind)))
	}
	return err
}

// Entries returns a small table.
func (e *entries) Entries(kind Kind) map[string][]byte {
	table := map[string][]byte{}
	for key, value := range e.all() {
		if key.kind == kind {
			table[key.key] = value
		}
	}
	return table
}

func (e *entries) all() map[entryKey][]byte {
	e.mu.Lock()
	defer e.mu.Unlock()
	return maps.Clone(e.values)
}

// Save changes entries of a small table; nil deletes one. If the disk does not
// allow that now, it is done when it does.
func (e *entries) Save(kind Kind, changes map[string][]byte) {
	e.mu.Lock()
	for name, value := range changes {
		key := entryKey{kind, name}
		delete(e.values, key)
		if value != nil {
			e.values[key] = value
		}
		e.unsaved.Insert(key)
	}
	e.mu.Unlock()

	e.disk.writing.Lock()
	defer e.disk.writing.Unlock()
	_ = e.flush() // the store's health reports it
}

// flush needs the disk's writing held.
func (e *entries) flush() error {
	changes := map[entryKey][]byte{}
	e.mu.Lock()
	for key := range e.unsaved {
		changes[key] = e.values[key]
	}
	e.unsaved.Clear()
	e.mu.Unlock()
	if len(changes) == 0 {
		return nil
	}
	err := e.disk.write(housekeeping, func(t *tx) error {
		for key, value := range changes {
			if err := t.putEntry(key, value); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.unsaved = e.unsaved.Union(sets.KeySet(changes))
	}
	return err
}
