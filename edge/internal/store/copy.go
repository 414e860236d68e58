package store

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A database is migrated, encrypted and repaired in one way: what is whole is copied to a
// new file, which then takes the old one's name. A crash at any point leaves one of the two.
const copySuffix = ".new"

var errTooFull = errors.New("the disk is too full")

// original is the readable content of a database.
type original struct {
	records map[int64]*Record
	entries map[entryKey][]byte
	objects func(view int64, visit func(*record.Record) error) error
}

func readFormat2(c *connection, with codec) (*original, error) {
	records, _, err := readRecords(c, with)
	if err != nil {
		return nil, err
	}
	entries, _, err := readEntries(c, with)
	return &original{records, entries, objectsOfFormat2(c, with)}, err
}

func objectsOfFormat2(c *connection, with codec) func(int64, func(*record.Record) error) error {
	read := func(o *Object) (*record.Record, error) {
		sealed, err := c.blob(selectBody, with.bodyID(o.Digest))
		if err != nil {
			return nil, err
		}
		json, err := with.openBody(sealed, o.Digest)
		if err != nil {
			return nil, err
		}
		return record.Parse(json)
	}
	return func(view int64, visit func(*record.Record) error) error {
		for cursor := newMemberCursor(view, nil); !cursor.done; {
			page, err := cursor.next(c, with)
			if err != nil {
				return err
			}
			for _, o := range page {
				r, err := read(o)
				if err == nil {
					err = visit(r)
				}
				if err != nil {
					return err
				}
			}
		}
		return nil
	}
}

// copied is what a copy holds.
type copied struct {
	views  sets.Set[int64]
	totals totals
}

// writeCopy leaves out the views that are damaged. If it fails, it leaves no file behind.
func writeCopy(path string, from *original, with codec) (*copied, error) {
	result, err := fillCopy(path+copySuffix, from, with)
	if err == nil {
		return result, nil
	}
	if hasCode(err, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) || errors.Is(err, syscall.ENOSPC) {
		err = tooFull(path, err)
	}
	return nil, errors.Join(err, removeFiles(path+copySuffix, "-journal", ""))
}

func tooFull(path string, cause error) error {
	var size int64
	if info, err := os.Stat(path); err == nil {
		size = info.Size()
	}
	return fmt.Errorf("%w, or failing: a copy needs about %d MB of free space in %s (%w)", errTooFull, size*5/4/1e6+1, dirOf(path), cause)
}

func fillCopy(path string, from *original, with codec) (_ *copied, err error) {
	if err := errors.Join(removeFiles(path, "-journal", ""), os.WriteFile(path, nil, 0o600)); err != nil {
		return nil, err
	}
	// Until it is complete, the copy needs no protection from a crash.
	c, err := connect(path, aloneOptions+"&_pragma=journal_mode(OFF)&_pragma=synchronous(OFF)&_pragma=secure_delete(ON)")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.close(), syncPath(path)) }()
	if err := c.script(fmt.Sprintf(schema, with.key.ID())); err != nil {
		return nil, err
	}
	t, result := &tx{connection: c, codec: with}, &copied{views: sets.New[int64]()}
	err = c.transact(func() error {
		for key, value := range from.entries {
			if err := t.putEntry(key, value); err != nil {
				return err
			}
		}
		for _, id := range slices.Sorted(maps.Keys(from.records)) {
			whole, err := t.copyView(id, from)
			if err != nil {
				return err
			}
			if whole {
				result.views.Insert(id)
			}
		}
		return t.putTotals()
	})
	result.totals = t.totals
	return result, err
}

func (t *tx) copyView(id int64, from *original) (whole bool, err error) {
	var sum protocol.Digest
	err = from.objects(id, func(r *record.Record) error {
		sum = sum.Plus(r.Digest)
		if err := t.putBody(r); err != nil {
			return err
		}
		return t.putMember(id, t.memberKey(r.Key), ObjectOf(r))
	})
	if err == nil && sum != from.records[id].Digest {
		err = seal.ErrDamaged
	}
	if corrupt(err) {
		klog.ErrorS(err, "A view is damaged on disk, and will be fetched again", "scope", from.records[id].Scope)
		return false, t.deleteMembers(id)
	}
	if err != nil {
		return false, err
	}
	return true, t.putRecord(id, from.records[id])
}

// adoptCopy puts the copy in the place of the database, which must be closed. The old log
// goes first, as it must never meet the new file.
func adoptCopy(path string) error {
	if err := removeFiles(path, "-wal", "-shm"); err != nil {
		return err
	}
	if err := syncPath(dirOf(path)); err != nil {
		return err
	}
	if err := os.Rename(path+copySuffix, path); err != nil {
		return err
	}
	return syncPath(dirOf(path))
}

func dirOf(path string) string { return filepath.Dir(path) }

func syncPath(path string) error {
	opened, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(opened.Sync(), opened.Close())
}

// convert brings a database to the present format and key.
func convert(path string, found header, with codec) error {
	if !writable(path) {
		return errReadOnly
	}
	c, err := connect(path, aloneOptions)
	if err != nil {
		return err
	}
	// With its log moved into it, the old file is complete by itself until the copy takes its name.
	if err := c.script("PRAGMA wal_checkpoint(TRUNCATE)"); err != nil && !corrupt(err) {
		return errors.Join(tooFull(path, err), c.close())
	}
	var from *original
	if found.format == 1 {
		from, err = readFormat1(c)
	} else {
		from, err = readFormat2(c, codec{})
	}
	if err == nil {
		_, err = writeCopy(path, from, with)
	}
	if err := errors.Join(err, c.close()); err != nil {
		return err
	}
	return adoptCopy(path)
}
