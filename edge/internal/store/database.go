package store

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"

	"k8s.io/klog/v2"
	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

// schemaVersion is the database's user_version. docs/storage.md describes the format.
const schemaVersion = 1

const schema = `
CREATE TABLE views (
	id INTEGER PRIMARY KEY, description TEXT NOT NULL,
	version INTEGER NOT NULL, needs INTEGER NOT NULL, current_at INTEGER NOT NULL, used_at INTEGER NOT NULL, awake INTEGER NOT NULL
) STRICT;
CREATE TABLE objects (view INTEGER NOT NULL, key TEXT NOT NULL, json BLOB NOT NULL, UNIQUE (view, key)) STRICT;
CREATE TABLE entries (kind TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)) STRICT;
PRAGMA user_version = 1;`

// checkUpTo is the size up to which a database is checked whole at the start. A
// larger one would delay the first answer; its faults are found when they are met.
const checkUpTo = 32 << 20

var errCorrupt = errors.New("the database is damaged")

// database is one connection, with its statements prepared once.
type database struct {
	pool       *sql.DB
	conn       *sql.Conn
	statements map[string]*sql.Stmt
}

func connect(path, options string) (*database, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	pool, err := sql.Open("sqlite", (&url.URL{Scheme: "file", Path: absolute, RawQuery: options}).String())
	if err != nil {
		return nil, err
	}
	conn, err := pool.Conn(context.Background())
	if err != nil {
		return nil, errors.Join(err, pool.Close())
	}
	return &database{pool: pool, conn: conn, statements: map[string]*sql.Stmt{}}, nil
}

func openDatabase(path string) (*database, error) {
	// SQLite gives its other files the mode of this one.
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	info, err := file.Stat()
	if err := errors.Join(err, file.Close()); err != nil {
		return nil, err
	}
	if err := refuseNewer(path); err != nil {
		return nil, err
	}
	db, err := prepare(path, "NORMAL", info.Size())
	if code := errorCode(err); code == sqlite3.SQLITE_IOERR || code == sqlite3.SQLITE_FULL {
		// A full disk has no room for the shared index of the log, which this mode does without.
		db, err = prepare(path, "EXCLUSIVE", info.Size())
	}
	return db, err
}

// refuseNewer looks at the version without changing the database, as opening it for writing would.
func refuseNewer(path string) error {
	options := "mode=ro"
	if _, err := os.Stat(path + "-wal"); errors.Is(err, fs.ErrNotExist) {
		options = "immutable=1"
	}
	db, err := connect(path, options)
	if err != nil {
		return nil //nolint:nilerr // opening it for writing tells why
	}
	version, _ := db.version() // likewise
	_ = db.close()
	return checkVersion(version)
}

func checkVersion(version int) error {
	if version > schemaVersion {
		return fmt.Errorf("it has format %d, from a newer release, and this release reads up to format %d: upgrade metarelay-edge, or remove the file", version, schemaVersion)
	}
	return nil
}

func (db *database) version() (version int, err error) {
	err = db.conn.QueryRowContext(context.Background(), "PRAGMA user_version").Scan(&version)
	return version, err
}

func prepare(path, locking string, size int64) (*database, error) {
	db, err := connect(path, "_pragma=locking_mode("+locking+")&_pragma=busy_timeout(1000)")
	if err != nil {
		return nil, err
	}
	if err := db.setUp(size); err != nil {
		return nil, errors.Join(err, db.close())
	}
	return db, nil
}

func (db *database) setUp(size int64) error {
	ctx := context.Background()
	version, err := db.version()
	if err := errors.Join(err, checkVersion(version)); err != nil {
		return err
	}
	if version == 0 {
		if _, err := db.conn.ExecContext(ctx, "PRAGMA auto_vacuum = INCREMENTAL"); err != nil {
			return err
		}
	}
	// NORMAL loses nothing to kill -9, and to a power cut only the last commits. It spares the flash.
	if _, err := db.conn.ExecContext(ctx, `PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;
		PRAGMA journal_size_limit = 4194304; PRAGMA cache_size = -1024; PRAGMA temp_store = MEMORY`); err != nil {
		return err
	}
	if version == 0 {
		return db.transact(func(*database) error {
			_, err := db.conn.ExecContext(ctx, schema)
			return err
		})
	}
	if size > checkUpTo {
		return nil
	}
	var verdict string
	if err := db.conn.QueryRowContext(ctx, "PRAGMA quick_check(1)").Scan(&verdict); err != nil || verdict == "ok" {
		return err
	}
	return fmt.Errorf("%w: %s", errCorrupt, verdict)
}

func (db *database) close() error {
	for _, statement := range db.statements {
		_ = statement.Close() // it repeats the statement's last error
	}
	return errors.Join(db.conn.Close(), db.pool.Close())
}

// exec returns how many rows the statement changed.
func (db *database) exec(query string, args ...any) (int64, error) {
	statement := db.statements[query]
	if statement == nil {
		var err error
		if statement, err = db.conn.PrepareContext(context.Background(), query); err != nil { //nolint:sqlclosecheck // closed with the database
			return 0, err
		}
		db.statements[query] = statement
	}
	result, err := statement.ExecContext(context.Background(), args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

func (db *database) transact(statements func(*database) error) error {
	_, err := db.exec("BEGIN IMMEDIATE")
	if err == nil {
		err = statements(db)
	}
	if err == nil {
		_, err = db.exec("COMMIT")
	}
	if err != nil {
		_, _ = db.exec("ROLLBACK") // after some errors SQLite has done so already
	}
	return err
}

// compact gives free pages back to the file system, and leaves no deleted content in the log.
func (db *database) compact() error {
	_, err := db.conn.ExecContext(context.Background(), "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
	return err
}

func errorCode(err error) int {
	if failure, ok := errors.AsType[*sqlite.Error](err); ok {
		return failure.Code() & 0xff
	}
	return sqlite3.SQLITE_OK
}

func corrupt(err error) bool {
	return errors.Is(err, errCorrupt) || errorCode(err) == sqlite3.SQLITE_CORRUPT || errorCode(err) == sqlite3.SQLITE_NOTADB
}

// setAside keeps one corrupt database for inspection: the latest.
func (s *Store) setAside(cause error) error {
	s.closeDatabase()
	for _, suffix := range []string{"-wal", "-shm"} {
		if err := os.Remove(s.path + suffix); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	if err := os.Rename(s.path, s.path+".corrupt"); err != nil {
		return err
	}
	s.corruptions.Inc()
	klog.ErrorS(cause, "The database is corrupt. It was set aside, and a new one will be filled from the cloud", "keptAs", s.path+".corrupt")
	return nil
}
