package store

import (
	"database/sql"
	"encoding/json"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// totals counts the rows of bodies, and their JSON. A body counts at least what a member does.
type totals struct{ bodies, bytes int64 }

// tx is a transaction, and knows the rows of format 2.
//
// A body that may have no member is loose: staged by a view whose catch-up is still
// arriving, or else retired. Only sweep deletes bodies, and only retired ones.
type tx struct {
	*connection
	codec
	totals totals
	deltas *deltas
	// now is the time since the store was opened, in nanoseconds.
	now int64
}

func (t *tx) putBody(r *record.Record) error {
	id, size := t.bodyID(r.Digest), int64(max(r.Size(), memberOverhead))
	added, err := t.exec("INSERT OR IGNORE INTO bodies VALUES (?, ?, ?)", id, size, t.sealBody(r.JSON, r.Digest))
	t.totals.bodies += added
	t.totals.bytes += added * size
	return err
}

// ensureBody says whether the table has an object's body. It adds one that only the journal has.
func (t *tx) ensureBody(o *Object) (bool, error) {
	found, err := t.number("SELECT count(*) FROM bodies WHERE id = ?", t.bodyID(o.Digest))
	if found > 0 || err != nil {
		return found > 0, err
	}
	json, err := t.deltas.resolve(o.Digest, func(d protocol.Digest) ([]byte, error) { return t.readBody(t.connection, d) })
	if json == nil || err != nil {
		return false, err
	}
	return true, t.putBody(&record.Record{Object: selector.Object{JSON: json}, Digest: o.Digest})
}

func (t *tx) stage(view int64, o *Object) error {
	_, err := t.exec("REPLACE INTO loose VALUES (?, ?, ?, 0, 0)", t.bodyID(o.Digest), view, t.memberKey(o.Key))
	return err
}

// claim ends a body's staging, and says whether it was staged.
func (t *tx) claim(view int64, o *Object) (bool, error) {
	found, err := t.exec("DELETE FROM loose WHERE body = ? AND staged_by = ?", t.bodyID(o.Digest), view)
	return found > 0, err
}

func (t *tx) unstage(view int64) error {
	_, err := t.exec("UPDATE OR IGNORE loose SET staged_by = 0 WHERE staged_by = ?", view)
	if err == nil {
		_, err = t.exec("DELETE FROM loose WHERE staged_by = ?", view)
	}
	return err
}

// retire is for a body that was replaced before it became a member.
func (t *tx) retire(view int64, r *record.Record) error {
	_, err := t.exec("REPLACE INTO loose VALUES (?, 0, ?, ?, ?)", t.bodyID(r.Digest), t.memberKey(r.Key), view, t.now)
	return err
}

func (t *tx) retireMember(view int64, key []byte) error {
	_, err := t.exec("REPLACE INTO loose SELECT body, 0, key, view, ? FROM members WHERE view = ? AND key = ?", t.now, view, key)
	return err
}

// putMember may replace a member only if that has been retired.
func (t *tx) putMember(view int64, key []byte, o *Object) error {
	_, err := t.exec("INSERT INTO members VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET body = excluded.body, object = excluded.object",
		view, key, t.bodyID(o.Digest), t.sealObject(o, key))
	return err
}

func (t *tx) deleteMember(view int64, key []byte) error {
	err := t.retireMember(view, key)
	if err == nil {
		_, err = t.exec("DELETE FROM members WHERE view = ? AND key = ?", view, key)
	}
	return err
}

// deleteMembers empties a view. No log names its bodies, so they need not be kept in memory.
func (t *tx) deleteMembers(view int64) error {
	_, err := t.exec("INSERT OR IGNORE INTO loose SELECT body, 0, key, 0, ? FROM members WHERE view = ?", t.now, view)
	if err == nil {
		_, err = t.exec("DELETE FROM members WHERE view = ?", view)
	}
	return err
}

var recordContext = []byte("view")

func (t *tx) putRecord(view int64, r *Record) error {
	text, err := json.Marshal(r)
	if err == nil {
		_, err = t.exec("INSERT INTO views VALUES (?, ?) ON CONFLICT DO UPDATE SET record = excluded.record", view, t.key.Seal(text, recordContext))
	}
	return err
}

func (t *tx) deleteView(view int64) error {
	if err := t.deleteMembers(view); err != nil {
		return err
	}
	if _, err := t.exec("DELETE FROM views WHERE id = ?", view); err != nil {
		return err
	}
	return t.unstage(view)
}

func (t *tx) putTotals() error {
	_, err := t.exec("UPDATE totals SET bodies = ?, bytes = ?", t.totals.bodies, t.totals.bytes)
	return err
}

// What one transaction sweeps is bounded, as SQLite writes its zeros to the log.
const (
	rowsPerSweep  = 1024
	bytesPerSweep = 4 << 20
)

type looseBody struct {
	id, retiredBy int64
	key           []byte
}

// sweep deletes some of the bodies that were retired before a time, the oldest first. keep gets
// those that a view's log may name. It says whether there may be more.
func (t *tx) sweep(before int64, keep func(view, id int64, sealed []byte)) (more bool, err error) {
	var due []looseBody
	err = t.each("SELECT body, retired_by, key FROM loose WHERE staged_by = 0 AND at <= ? ORDER BY at LIMIT ?", func(rows *sql.Rows) error {
		var b looseBody
		err := rows.Scan(&b.id, &b.retiredBy, &b.key)
		due = append(due, b)
		return err
	}, before, rowsPerSweep)
	if err != nil {
		return false, err
	}
	enough := t.totals.bytes - bytesPerSweep
	for _, b := range due {
		if t.totals.bytes < enough {
			return true, nil
		}
		if err := t.sweepOne(b, keep); err != nil {
			return false, err
		}
	}
	return len(due) == rowsPerSweep, nil
}

func (t *tx) sweepOne(b looseBody, keep func(view, id int64, sealed []byte)) error {
	if _, err := t.exec("DELETE FROM loose WHERE body = ? AND staged_by = 0", b.id); err != nil {
		return err
	}
	size, err := t.number(`SELECT size FROM bodies WHERE id = ?1
		AND NOT EXISTS (SELECT 1 FROM members INDEXED BY members_by_key WHERE key = ?2 AND body = ?1) AND NOT EXISTS (SELECT 1 FROM loose WHERE body = ?1)`, b.id, b.key)
	if err != nil || size == 0 {
		return err
	}
	if b.retiredBy != 0 {
		sealed, err := t.blob(selectBody, b.id)
		if err != nil {
			return err
		}
		keep(b.retiredBy, b.id, sealed)
	}
	t.totals.bodies--
	t.totals.bytes -= size
	_, err = t.exec("DELETE FROM bodies WHERE id = ?", b.id)
	return err
}

const (
	selectBody = "SELECT json FROM bodies WHERE id = ?"
	// selectBodies takes a JSON array of numbers, and gives each body with its place in that.
	selectBodies = "SELECT wanted.key, bodies.json FROM json_each(?) AS wanted CROSS JOIN bodies ON bodies.id = wanted.value"
)
