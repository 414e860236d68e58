package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"syscall"

	sqlite3 "modernc.org/sqlite/lib"
)

// format is the database's user_version. docs/storage.md describes it.
const format = 2

// The id of a body is not its rowid. So bodies lie in the order in which they came, and those of one commit or one list share pages.
const schema = `
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE views (id INTEGER PRIMARY KEY, record BLOB NOT NULL) STRICT;
CREATE TABLE members (view INTEGER NOT NULL, key BLOB NOT NULL, body INTEGER NOT NULL, object BLOB NOT NULL, PRIMARY KEY (view, key)) STRICT, WITHOUT ROWID;
CREATE INDEX members_by_key ON members (key);
CREATE TABLE bodies (id INTEGER NOT NULL UNIQUE, size INTEGER NOT NULL, json BLOB NOT NULL) STRICT;
CREATE TABLE loose (
	body INTEGER NOT NULL, staged_by INTEGER NOT NULL, key BLOB NOT NULL, retired_by INTEGER NOT NULL, at INTEGER NOT NULL, PRIMARY KEY (body, staged_by)
) STRICT, WITHOUT ROWID;
CREATE TABLE totals (bodies INTEGER NOT NULL, bytes INTEGER NOT NULL) STRICT;
INSERT INTO totals VALUES (0, 0);
CREATE TABLE entries (kind TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)) STRICT;
PRAGMA user_version = 2;
PRAGMA application_id = %d;
COMMIT;`

// NORMAL loses nothing to kill -9, and to a power cut only what came after the last checkpoint. It spares the flash.
const writerSettings = `PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON;
	PRAGMA wal_autocheckpoint = %d; PRAGMA journal_size_limit = %d; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY`

const (
	pageSize       = 4096
	readersAtOnce  = 2
	sharedOptions  = "_pragma=busy_timeout(1000)"
	aloneOptions   = "_pragma=locking_mode(EXCLUSIVE)"
	readerOptions  = sharedOptions + "&_pragma=query_only(1)&_pragma=cache_size(-256)"
	unlockedReader = "mode=ro&vfs=unix-none&" + aloneOptions
)

var errReadOnly = errors.New("the data directory is read-only")

// header is what a database says of itself.
type header struct {
	// format is 0 for a database that is missing or empty.
	format int64
	keyID  uint32
}

// inspect opens a database without changing any file, as opening it for writing would.
func inspect(path string) (*connection, error) {
	if log, err := os.Stat(path + "-wal"); err != nil || log.Size() == 0 {
		return connect(path, "immutable=1")
	}
	return connect(path, unlockedReader)
}

func readHeader(path string) (header, error) {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return header{}, nil
	}
	c, err := inspect(path)
	if err != nil {
		return header{}, err
	}
	format, err := c.number("PRAGMA user_version")
	if err != nil {
		return header{}, errors.Join(err, c.close())
	}
	keyID, err := c.number("PRAGMA application_id")
	return header{format, uint32(keyID)}, errors.Join(err, c.close()) //nolint:gosec // it has 32 bits
}

// file is an open database: one connection that writes, and a few that read beside it.
type file struct {
	path string
	// writer and readers lend connections. They are one channel where there can be only one. A nil reader is not open yet.
	writer, readers chan *connection
	readOnly        bool
	closing         sync.Once
}

// openFile makes the database if there is none. logBytes is the size from which the log is moved into it.
func openFile(path string, keyID uint32, logBytes int64) (*file, error) {
	if !writable(path) {
		c, err := inspect(path)
		if err != nil {
			return nil, err
		}
		f := alone(path, c)
		f.readOnly = true
		return f, nil
	}
	c, err := openWriter(path, sharedOptions, keyID, logBytes)
	if hasCode(err, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_CANTOPEN) {
		// A full disk has no room for the shared index of the log, which a single connection does without.
		if c, err = openWriter(path, aloneOptions, keyID, logBytes); err == nil {
			return alone(path, c), nil
		}
	}
	if err != nil {
		return nil, err
	}
	f := alone(path, c)
	f.readers = make(chan *connection, readersAtOnce)
	for range readersAtOnce {
		f.readers <- nil
	}
	return f, nil
}

func alone(path string, c *connection) *file {
	only := make(chan *connection, 1)
	only <- c
	return &file{path: path, writer: only, readers: only}
}

// writable makes the file if it is missing. SQLite gives its other files the mode of this one.
func writable(path string) bool {
	const writeAccess = 2
	for _, needed := range []string{dirOf(path), path, path + "-wal"} {
		if err := syscall.Access(needed, writeAccess); errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
			return false
		}
	}
	if created, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		_ = created.Close() // nothing was written
	}
	return true
}

func openWriter(path, options string, keyID uint32, logBytes int64) (*connection, error) {
	c, err := connect(path, options)
	if err != nil {
		return nil, err
	}
	found, err := c.number("PRAGMA user_version")
	if err == nil && found == 0 {
		err = c.script(fmt.Sprintf(schema, keyID))
	}
	if err == nil {
		err = c.script(fmt.Sprintf(writerSettings, logBytes/pageSize, logBytes))
	}
	if err == nil {
		_, err = c.number("SELECT count(*) FROM sqlite_schema")
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (f *file) read(queries func(*connection) error) (err error) {
	c := <-f.readers
	defer func() { f.readers <- c }()
	if c == nil {
		if c, err = connect(f.path, readerOptions); err != nil {
			return err
		}
	}
	return queries(c)
}

func (f *file) write(statements func(*connection) error) error {
	if f.readOnly {
		return errReadOnly
	}
	c := <-f.writer
	defer func() { f.writer <- c }()
	return statements(c)
}

// close waits for the connections that are lent.
func (f *file) close() (err error) {
	f.closing.Do(func() {
		if f.readers != f.writer {
			for range readersAtOnce {
				if c := <-f.readers; c != nil {
					err = errors.Join(err, c.close())
				}
			}
		}
		err = errors.Join(err, (<-f.writer).close())
	})
	return err
}

// removeFiles removes a database's files, the database itself last.
func removeFiles(path string, suffixes ...string) error {
	for _, suffix := range suffixes {
		if err := os.Remove(path + suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
