package store

import (
	"database/sql"
	"encoding/json"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// readFormat1 reads a database of the first release, in which each view had its own copy of every body.
func readFormat1(c *connection) (*original, error) {
	from := &original{records: map[int64]*Record{}, entries: map[entryKey][]byte{}}
	_, err := c.survivors("SELECT id, description, version, needs, current_at, used_at, awake FROM views", func(rows *sql.Rows) error {
		var id, version, needs, currentAt, usedAt int64
		var description []byte
		r := &Record{}
		if err := rows.Scan(&id, &description, &version, &needs, &currentAt, &usedAt, &r.Awake); err != nil {
			return err
		}
		if json.Unmarshal(description, &r.Content) != nil || r.Resource == nil {
			return seal.ErrDamaged
		}
		// Versions were stored as the signed number with the same bits.
		r.Version, r.CurrentAt, r.UsedAt = uint64(version), time.Unix(currentAt, 0), time.Unix(usedAt, 0) //nolint:gosec // see above
		r.miss(protocol.Written{Scope: r.Scope, Version: uint64(needs)})                                  //nolint:gosec // likewise
		from.records[id] = r
		return nil
	})
	if err != nil {
		return nil, err
	}
	_, err = c.survivors("SELECT kind, key, value FROM entries", func(rows *sql.Rows) error {
		var key entryKey
		var value []byte
		if err := rows.Scan(&key.kind, &key.key, &value); err != nil {
			return err
		}
		from.entries[key] = value
		return nil
	})
	from.objects = func(view int64, visit func(*record.Record) error) error {
		return c.each("SELECT json FROM objects WHERE view = ?", func(rows *sql.Rows) error {
			var object sql.RawBytes
			if err := rows.Scan(&object); err != nil {
				return seal.ErrDamaged
			}
			r, err := record.Parse(slices.Clone(object))
			if err != nil {
				return seal.ErrDamaged
			}
			return visit(r)
		}, view)
	}
	return from, err
}
