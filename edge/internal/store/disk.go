package store

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"
)

// ErrWrite marks a write that the disk did not take.
var ErrWrite = errors.New("cannot write to the node's database")

var errClosed = errors.New("the database is closed")

// disk runs transactions, one at a time, and reads beside them. It knows whether they work.
type disk struct {
	// Fixed.
	codec
	path              string
	logBytes          int64
	opened            time.Time
	committed         func()
	commits, failures prometheus.Counter
	health            health
	deltas            *deltas
	// rebuild replaces a damaged file. It is called with writing held.
	rebuild func(cause error, urgent bool) error

	// writing is held for a transaction and the changes in memory that go with it. It is taken before swapping.
	writing sync.Mutex
	// unsynced says that the log has commits.
	unsynced bool
	closed   bool
	journal  journal

	swapping sync.RWMutex
	file     *file // nil while it cannot be opened, and after close

	totals atomic.Pointer[totals]
	// damage is what a read has found, until the file is rebuilt.
	damage atomic.Pointer[error]
}

func (d *disk) read(queries func(*connection) error) error {
	d.swapping.RLock()
	defer d.swapping.RUnlock()
	if d.file == nil {
		return errClosed
	}
	err := d.file.read(queries)
	d.noteDamage(err)
	return err
}

func (d *disk) noteDamage(err error) {
	if corrupt(err) && d.damage.CompareAndSwap(nil, &err) {
		klog.ErrorS(err, "The database is corrupt in part. What is whole is still served")
	}
}

// now is above 0, which stands for "before the start".
func (d *disk) now() int64 { return int64(time.Since(d.opened)) + 1 }

// write runs one transaction for a view, or for housekeeping. The caller holds writing.
func (d *disk) write(writer int64, statements func(*tx) error) error {
	err := d.transact(statements, writer != housekeeping)
	if corrupt(err) {
		d.noteDamage(err)
		err = d.transact(statements, writer != housekeeping)
	}
	switch {
	case err == nil:
		d.unsynced = true
		d.commits.Inc()
		d.committed()
	case errors.Is(err, ErrLost) || errors.Is(err, ErrOverBudget):
		return err
	default:
		d.failures.Inc()
		err = fmt.Errorf("%w: %w", ErrWrite, err)
	}
	d.health.note(writer, err)
	return err
}

func (d *disk) transact(statements func(*tx) error, urgent bool) error {
	if damage := d.damage.Load(); damage != nil {
		if err := d.rebuild(*damage, urgent); err != nil {
			return err
		}
	}
	return d.use(func(c *connection) error {
		before := *d.totals.Load()
		t := &tx{connection: c, codec: d.codec, totals: before, deltas: d.deltas, now: d.now()}
		err := c.transact(func() error {
			if err := statements(t); err != nil || t.totals == before {
				return err
			}
			return t.putTotals()
		})
		if err == nil {
			d.totals.Store(&t.totals)
		}
		return err
	})
}

// use lends the writer's connection. The caller holds writing.
func (d *disk) use(statements func(*connection) error) error {
	if d.file == nil {
		return errClosed
	}
	return d.file.write(statements)
}

// reopen closes the file, lets between do what it will, and opens it again. The caller holds writing.
func (d *disk) reopen(between func() error) error {
	d.swapping.Lock()
	defer d.swapping.Unlock()
	d.closeFile()
	failed := between()
	var err error
	d.file, err = openFile(d.path, d.key.ID(), d.logBytes)
	return errors.Join(failed, err)
}

func (d *disk) closeFile() {
	if d.file == nil {
		return
	}
	if err := d.file.close(); err != nil {
		klog.ErrorS(err, "Cannot close the database cleanly; nothing committed is lost")
	}
	d.file = nil
}

func (d *disk) close() {
	d.writing.Lock()
	defer d.writing.Unlock()
	d.swapping.Lock()
	defer d.swapping.Unlock()
	d.closed = true
	if err := d.journal.close(); err != nil {
		klog.ErrorS(err, "Cannot sync the journal; a power cut may take its last commits")
	}
	d.closeFile()
}

// sync makes the commits so far survive a power cut, and empties the log of deleted content. The caller holds writing.
func (d *disk) sync() error {
	if !d.unsynced {
		return nil
	}
	return d.use(func(c *connection) error {
		var busy, frames, moved int
		err := c.conn.QueryRowContext(context.Background(), "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&busy, &frames, &moved)
		d.unsynced = err != nil || busy != 0
		d.noteDamage(err)
		return err
	})
}

// shrink gives some free pages back to the file system, if there are over spare bytes of them. The caller holds writing.
func (d *disk) shrink(spare int64) (more bool, err error) {
	const pagesAtOnce = "1024"
	err = d.use(func(c *connection) error {
		free, err := c.number("PRAGMA freelist_count")
		if more = free*pageSize > spare; err != nil || !more {
			return err
		}
		d.unsynced = true
		return c.script("PRAGMA incremental_vacuum(" + pagesAtOnce + ")")
	})
	d.noteDamage(err)
	return more && err == nil, err
}
