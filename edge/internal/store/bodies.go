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

// retiredFor is how long a body stays on disk after its last view has let go of it, if there is room.
const retiredFor = 25 * time.Second

// ErrGone means that a body cannot be read: it was replaced long ago, or the disk is damaged.
var ErrGone = errors.New("the node no longer has this version of an object")

// Bodies reads objects' JSON, which the caller must not change.
type Bodies struct {
	disk    *disk
	cache   *cache
	retired *retired
}

// JSON returns an object's body.
func (b *Bodies) JSON(o *Object) ([]byte, error) { return b.JSONIn(nil, o) }

// JSONIn is JSON, whose result is valid only until the room is used again.
func (b *Bodies) JSONIn(room *Room, o *Object) ([]byte, error) {
	key := cacheKey{o.Digest, JSON}
	if json := b.cache.get(key, room); json != nil {
		return json, nil
	}
	json, err := b.read(o)
	if err == nil {
		b.cache.put(key, json)
	}
	return json, err
}

// Encoded returns what encode makes of an object's body, and keeps that for the next call. room is as in JSONIn.
func (b *Bodies) Encoded(room *Room, o *Object, encoding Encoding, encode func(json []byte) ([]byte, error)) ([]byte, error) {
	key := cacheKey{o.Digest, encoding}
	if encoded := b.cache.get(key, room); encoded != nil {
		return encoded, nil
	}
	json, err := b.JSON(o)
	if err != nil {
		return nil, err
	}
	encoded, err := encode(json)
	if err == nil {
		// JSON is read again in a fraction of the time that an encoding takes.
		b.cache.dropIfShort(cacheKey{o.Digest, JSON})
		b.cache.put(key, encoded)
	}
	return encoded, err
}

// Preload brings bodies into the cache with one query, which is faster than one each. What it cannot read, JSON will report.
func (b *Bodies) Preload(objects []*Object) {
	var missing []*Object
	var ids []int64
	for _, o := range objects {
		if !b.cache.has(o.Digest) {
			missing = append(missing, o)
			ids = append(ids, b.disk.bodyID(o.Digest))
		}
	}
	if len(missing) < 2 {
		return
	}
	keep := func(rows *sql.Rows) error {
		var index int
		var sealed sql.RawBytes // as in blob
		if err := rows.Scan(&index, &sealed); err != nil {
			return err
		}
		body, err := b.disk.openBody(sealed, missing[index].Digest)
		if err == nil {
			b.cache.put(cacheKey{missing[index].Digest, JSON}, body)
		}
		return err
	}
	wanted, _ := json.Marshal(ids) // numbers cannot fail
	_ = b.disk.read(func(c *connection) error { return c.each(selectBodies, keep, string(wanted)) })
}

// Fit makes the cache yield to indexes that have grown.
func (b *Bodies) Fit() { b.cache.fit() }

// OnDisk says whether an object's body would be there after a restart.
func (b *Bodies) OnDisk(o *Object) bool {
	json, err := b.disk.deltas.resolve(o.Digest, b.readDisk)
	return err == nil && json != nil
}

func (b *Bodies) read(o *Object) ([]byte, error) {
	json, err := b.disk.deltas.resolve(o.Digest, b.readWhole)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrGone, err)
	}
	if json == nil {
		return nil, ErrGone
	}
	return json, nil
}

// readWhole returns nil for a body that is not kept as such.
func (b *Bodies) readWhole(d protocol.Digest) ([]byte, error) {
	if json, err := b.readDisk(d); json != nil || err != nil {
		return json, err
	}
	// A body gets here before it leaves the disk.
	if json, err := b.disk.openBody(b.retired.get(b.disk.bodyID(d)), d); err == nil {
		return json, nil
	}
	return nil, nil
}

func (b *Bodies) readDisk(d protocol.Digest) (json []byte, err error) {
	err = b.disk.read(func(c *connection) error {
		json, err = b.disk.readBody(c, d)
		return err
	})
	return json, err
}

func (b *Bodies) remember(records []*record.Record) {
	for _, r := range records {
		b.cache.put(cacheKey{r.Digest, JSON}, r.JSON)
	}
}

// sweep deletes some of the bodies that have been retired for so long. The caller holds writing.
func (b *Bodies) sweep(age time.Duration) (more bool, err error) {
	before := max(b.disk.now()-int64(age), 0)
	var due int64
	err = b.disk.use(func(c *connection) (err error) {
		due, err = c.number("SELECT EXISTS (SELECT 1 FROM loose WHERE staged_by = 0 AND at <= ?)", before)
		return err
	})
	b.disk.noteDamage(err)
	if err != nil || due == 0 {
		return false, err
	}
	err = b.disk.write(housekeeping, func(t *tx) (err error) {
		more, err = t.sweep(before, b.retired.keep)
		return err
	})
	return more && err == nil, err
}
