package store

import (
	"context"
	"database/sql"
	"errors"
	"net/url"
	"path/filepath"
	"slices"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

// connection is one connection to SQLite, with its statements prepared once.
type connection struct {
	pool       *sql.DB
	conn       *sql.Conn
	statements map[string]*sql.Stmt
}

func connect(path, options string) (*connection, error) {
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
	return &connection{pool: pool, conn: conn, statements: map[string]*sql.Stmt{}}, nil
}

func (c *connection) close() error {
	for _, statement := range c.statements {
		_ = statement.Close() // it repeats the statement's last error
	}
	return errors.Join(c.conn.Close(), c.pool.Close())
}

func (c *connection) prepared(query string) (*sql.Stmt, error) {
	if statement := c.statements[query]; statement != nil {
		return statement, nil
	}
	statement, err := c.conn.PrepareContext(context.Background(), query)
	if err == nil {
		c.statements[query] = statement
	}
	return statement, err
}

// script runs statements that are needed seldom.
func (c *connection) script(statements string) error {
	_, err := c.conn.ExecContext(context.Background(), statements)
	return err
}

// exec returns how many rows the statement changed.
func (c *connection) exec(query string, args ...any) (int64, error) {
	statement, err := c.prepared(query)
	if err != nil {
		return 0, err
	}
	result, err := statement.ExecContext(context.Background(), args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// each calls scan for each row of a query.
func (c *connection) each(query string, scan func(*sql.Rows) error, args ...any) error {
	statement, err := c.prepared(query)
	if err != nil {
		return err
	}
	rows, err := statement.QueryContext(context.Background(), args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := scan(rows); err != nil {
			return err
		}
	}
	return rows.Err()
}

// number returns the one column of a query's last row, or 0 if it has none.
func (c *connection) number(query string, args ...any) (number int64, err error) {
	err = c.each(query, func(rows *sql.Rows) error { return rows.Scan(&number) }, args...)
	return number, err
}

// blob is number for bytes, and returns nil if there is no row.
func (c *connection) blob(query string, args ...any) (blob []byte, err error) {
	err = c.each(query, func(rows *sql.Rows) error {
		// The driver has made this copy, and keeps no reference to it. Scanning into a slice would make another.
		var raw sql.RawBytes
		err := rows.Scan(&raw)
		blob = raw
		return err
	}, args...)
	return blob, err
}

// survivors is each for a whole table, in which it skips damaged rows. It gets around a
// damaged page by reading from both ends, so scan may see a row twice.
func (c *connection) survivors(query string, scan func(*sql.Rows) error) (damage, err error) {
	for _, order := range []string{" ORDER BY rowid", " ORDER BY rowid DESC"} {
		err := c.each(query+order, func(rows *sql.Rows) error {
			if err := scan(rows); err != nil {
				damage = errors.Join(seal.ErrDamaged, err)
			}
			return nil
		})
		if !corrupt(err) {
			return damage, err
		}
		damage = err
	}
	return damage, nil
}

func (c *connection) transact(statements func() error) error {
	_, err := c.exec("BEGIN IMMEDIATE")
	if err == nil {
		err = statements()
	}
	if err == nil {
		_, err = c.exec("COMMIT")
	}
	if err != nil {
		_, _ = c.exec("ROLLBACK") // after some errors SQLite has done so already
	}
	return err
}

func hasCode(err error, codes ...int) bool {
	failure, ok := errors.AsType[*sqlite.Error](err)
	return ok && slices.Contains(codes, failure.Code()&0xff)
}

func corrupt(err error) bool {
	return errors.Is(err, seal.ErrDamaged) || hasCode(err, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
}
