package store

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// ErrLost means that the database does not hold a view as it was committed.
var ErrLost = errors.New("the view is damaged or missing on disk")

// View is what is stored about a view, besides its objects.
type View struct {
	ID int64
	Description
	Marks
}

// Description changes only together with the objects.
type Description struct {
	Scope    protocol.Scope     `json:"scope"`
	Resource *protocol.Resource `json:"resource"`
	Digest   protocol.Digest    `json:"digest"`
	Objects  int                `json:"objects"`
	Bytes    int64              `json:"bytes"`
	// Since is the version from which, as far as the node knows, the view has not changed.
	Since uint64 `json:"since"`
	// Rewound is the version that the view had before the cluster was restored.
	Rewound uint64 `json:"rewound,omitempty"`
}

// Marks can change while the objects do not.
type Marks struct {
	// Version is the view's position, and 0 before its first commit.
	Version uint64
	// Needs is a version that the view must reach to reflect the node's own writes.
	Needs uint64
	// CurrentAt is when the view was last known to be current, and UsedAt when it was last read.
	CurrentAt, UsedAt time.Time
	Awake             bool
}

// Commit is one atomic change of a view.
type Commit struct {
	View View
	// Whole says that Put is all the objects. Otherwise the view must be on disk already.
	Whole  bool
	Put    []*record.Record
	Delete []string
}

// Versions are stored as the signed number with the same bits.
func signed(version uint64) int64   { return int64(version) }  //nolint:gosec // see above
func unsigned(version int64) uint64 { return uint64(version) } //nolint:gosec // see above

func (s *Store) readViews() (views []View, err error) {
	err = s.each("SELECT id, description, version, needs, current_at, used_at, awake FROM views ORDER BY id", func(rows *sql.Rows) error {
		var v View
		var description []byte
		var version, needs, currentAt, usedAt int64
		if err := rows.Scan(&v.ID, &description, &version, &needs, &currentAt, &usedAt, &v.Awake); err != nil {
			return err
		}
		if json.Unmarshal(description, &v.Description) != nil || v.Resource == nil {
			return fmt.Errorf("%w: view %d has no description", errCorrupt, v.ID)
		}
		v.Version, v.Needs, v.CurrentAt, v.UsedAt = unsigned(version), unsigned(needs), time.Unix(currentAt, 0), time.Unix(usedAt, 0)
		views = append(views, v)
		return nil
	})
	return views, err
}

// Load returns a view's objects in key order, or ErrLost if they do not have its digest.
func (s *Store) Load(v View) ([]*record.Record, error) {
	records := make([]*record.Record, 0, v.Objects)
	err := s.scan(v, func(object sql.RawBytes) (protocol.Digest, error) {
		r, err := record.Parse(append([]byte(nil), object...))
		if err != nil {
			return protocol.Digest{}, ErrLost
		}
		records = append(records, r)
		return r.Digest, nil
	})
	return records, err
}

// Object returns one object of a view, or nil if the view has none with that key.
func (s *Store) Object(view int64, key string) (object []byte, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	err = s.each("SELECT json FROM objects WHERE view = ? AND key = ?", func(rows *sql.Rows) error { return rows.Scan(&object) }, view, key)
	return object, err
}

// Verify is Load without keeping anything.
func (s *Store) Verify(v View) error {
	return s.scan(v, func(object sql.RawBytes) (protocol.Digest, error) { return protocol.DigestOf(object), nil })
}

func (s *Store) scan(v View, visit func(sql.RawBytes) (protocol.Digest, error)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	var sum protocol.Digest
	err := s.recovering(s.each("SELECT json FROM objects WHERE view = ? ORDER BY key", func(rows *sql.Rows) error {
		var object sql.RawBytes
		if err := rows.Scan(&object); err != nil {
			return err
		}
		digest, err := visit(object)
		sum = sum.Plus(digest)
		return err
	}, v.ID))
	if err == nil && sum != v.Digest {
		return ErrLost
	}
	return err
}

// Commit changes a view's objects and position in one transaction.
func (s *Store) Commit(c Commit) error {
	description, err := json.Marshal(c.View.Description)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	v := c.View
	return s.write(v.ID, func(db *database) error {
		// Needs only grows here: a write may have raised it since this commit was prepared.
		query := "UPDATE views SET description = ?2, version = ?3, needs = max(needs, ?4), current_at = ?5, used_at = ?6, awake = ?7 WHERE id = ?1"
		if c.Whole {
			query = "REPLACE INTO views VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)"
			if _, err := db.exec("DELETE FROM objects WHERE view = ?", v.ID); err != nil {
				return err
			}
		}
		found, err := db.exec(query, v.ID, string(description), signed(v.Version), signed(v.Needs), v.CurrentAt.Unix(), v.UsedAt.Unix(), v.Awake)
		if err != nil {
			return err
		}
		if found == 0 {
			return ErrLost
		}
		for _, key := range c.Delete {
			if _, err := db.exec("DELETE FROM objects WHERE view = ? AND key = ?", v.ID, key); err != nil {
				return err
			}
		}
		for _, r := range c.Put {
			if _, err := db.exec("INSERT INTO objects VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET json = excluded.json", v.ID, r.Key, r.JSON); err != nil {
				return err
			}
		}
		return nil
	})
}

// Remark is new marks for a view. Its Version counts only if the view is still at From.
type Remark struct {
	ID   int64
	From uint64
	Marks
}

// Remark stores the marks of many views in one transaction.
func (s *Store) Remark(remarks []Remark) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.write(housekeeping, func(db *database) error {
		for _, r := range remarks {
			if _, err := db.exec("UPDATE views SET version = iif(version = ?2, ?3, version), needs = max(needs, ?4), current_at = ?5, used_at = ?6, awake = ?7 WHERE id = ?1",
				r.ID, signed(r.From), signed(r.Version), signed(r.Needs), r.CurrentAt.Unix(), r.UsedAt.Unix(), r.Awake); err != nil {
				return err
			}
		}
		return nil
	})
}

// Drop removes views. If the disk does not allow that now, it is done when it does.
func (s *Store) Drop(ids ...int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.undropped = append(s.undropped, ids...)
	s.flush()
}
