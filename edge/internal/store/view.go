package store

import (
	"bytes"
	"cmp"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// ErrLost means that the database does not hold a view as it was committed.
var ErrLost = errors.New("the view is damaged or missing on disk")

// membersPerQuery keeps a large view from holding a connection for long.
const membersPerQuery = 2048

// View is one view on disk. It is there from its first commit until it is dropped.
type View struct {
	// Fixed.
	views *Views
	id    int64

	// record is replaced while marking is held.
	record  atomic.Pointer[Record]
	marking sync.Mutex
	unsaved atomic.Bool
	// ahead is nil unless the journal has commits of the view. It changes while marking and the disk's writing are held.
	ahead *ahead

	// lost says that its members did not survive a rebuild of the file.
	lost    atomic.Bool
	dropped atomic.Bool

	// Guarded by the disk's writing.
	staged   int64
	reserved int64
	// unwritten is the size of the last write, if the disk did not take it.
	unwritten int64
}

// Record returns the view's record, which must not be changed.
func (v *View) Record() *Record { return v.record.Load() }

func (v *View) edit(change func(*Record)) {
	v.marking.Lock()
	defer v.marking.Unlock()
	next := *v.record.Load()
	change(&next)
	v.record.Store(&next)
}

// Mark changes the marks. They reach the disk with the next commit, or with SaveMarks.
func (v *View) Mark(change func(*Marks)) {
	v.edit(func(r *Record) { change(&r.Marks) })
	v.unsaved.Store(true)
}

// Miss notes that part of the view lacks something until a version. It says whether the marks must be saved for that to hold after a crash.
func (v *View) Miss(w protocol.Written) (added bool) {
	v.edit(func(r *Record) { added = r.miss(w) })
	v.unsaved.Store(true)
	return added
}

// Members visits the objects, in no order. No commit may run meanwhile. If they are not what was committed, it ends with ErrLost.
func (v *View) Members(visit func(*Object) error) error {
	var sum protocol.Digest
	err := v.scan(nil, func(o *Object) error {
		sum = sum.Plus(o.Digest)
		return visit(o)
	})
	if err == nil && sum != v.Record().Digest {
		return ErrLost
	}
	return err
}

// Part is Members for one name or, with none, for one namespace and perhaps a few more objects. It reads no others.
func (v *View) Part(namespace, name string, visit func(*Object) error) error {
	if name == "" {
		return v.scan(v.views.disk.namespaceKey(namespace), visit)
	}
	return v.scan(v.views.disk.memberKey(record.Key(namespace, name)), visit)
}

func (v *View) scan(prefix []byte, visit func(*Object) error) error {
	d, patched := v.views.disk, v.aheadObjects()
	for cursor := newMemberCursor(v.id, prefix); !cursor.done; {
		var page []*Object
		err := d.read(func(c *connection) (err error) {
			page, err = cursor.next(c, d.codec)
			return err
		})
		if err != nil {
			return fmt.Errorf("%w: %w", ErrLost, err)
		}
		if v.lost.Load() || v.dropped.Load() {
			return ErrLost
		}
		for _, o := range page {
			if err := visit(cmp.Or(patched[o.Key], o)); err != nil {
				return err
			}
		}
	}
	return nil
}

// memberCursor reads the members whose keys have a prefix, page by page.
type memberCursor struct {
	view        int64
	from, until []byte
	done        bool
}

func newMemberCursor(view int64, prefix []byte) *memberCursor {
	const longerThanAnyKey = 32
	return &memberCursor{view: view, from: append([]byte{}, prefix...), until: slices.Concat(prefix, bytes.Repeat([]byte{0xff}, longerThanAnyKey))}
}

func (m *memberCursor) next(c *connection, with codec) (page []*Object, err error) {
	var key []byte
	err = c.each("SELECT key, object FROM members WHERE view = ? AND key >= ? AND key < ? ORDER BY key LIMIT ?", func(rows *sql.Rows) error {
		var sealed sql.RawBytes
		if err := rows.Scan(&key, &sealed); err != nil {
			return err
		}
		o, err := with.openObject(sealed, key)
		page = append(page, o)
		return err
	}, m.view, m.from, m.until, membersPerQuery)
	m.from, m.done = slices.Concat(key, []byte{0}), len(page) < membersPerQuery
	return page, err
}

// Dropped says whether the view has been dropped.
func (v *View) Dropped() bool { return v.dropped.Load() }

// ForgetRetired frees the bodies that only the view's log needed.
func (v *View) ForgetRetired() { v.views.bodies.retired.forget(v.id) }
