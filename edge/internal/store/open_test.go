package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

func TestWrongOrMissingKeyIsRefusedWithNoFileChanged(t *testing.T) {
	dir, c := t.TempDir(), podsOf("a", 5, 100)
	s := open(t, dir, keyOf("right"), roomy)
	fill(t, s, "a", c)
	killed := filesOf(t, dir)
	s.Close()
	for name, before := range map[string]files{"killed": killed, "closed": filesOf(t, dir)} {
		dir := before.restore(t)
		for _, key := range []seal.Key{{}, keyOf("wrong")} {
			if _, err := tryOpen(dir, key, roomy); err == nil || !strings.Contains(err.Error(), "--encryption-key-file") {
				t.Fatalf("%s: the error is %v", name, err)
			}
			if !maps.Equal(filesOf(t, dir), before) {
				t.Errorf("%s: the files have changed", name)
			}
		}
		s := open(t, dir, keyOf("right"), roomy)
		must(t, compare(s, s.Views.All()[0], c))
	}
}

func TestKeyEncryptsAPlainDatabase(t *testing.T) {
	dir, c := t.TempDir(), podsOf("private", 5, 2*maskedBytes)
	s := open(t, dir, seal.Key{}, roomy)
	fill(t, s, "private", c)
	s.Save(Rights, map[string][]byte{"who": []byte("grant")})
	plain := filesOf(t, dir)
	dir = plain.restore(t)
	s = open(t, dir, keyOf("right"), roomy)
	must(t, compare(s, s.Views.All()[0], c))
	for _, text := range []string{"private", "secret(", "pod-1", "Z3JhbnQ="} {
		if !plain.have(text) || filesOf(t, dir).have(text) {
			t.Errorf("%q is not hidden by the key alone", text)
		}
	}
	if got := s.Entries(Rights)["who"]; string(got) != "grant" {
		t.Errorf("the entry is %q", got)
	}
}

const schema1 = `PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
CREATE TABLE views (
	id INTEGER PRIMARY KEY, description TEXT NOT NULL,
	version INTEGER NOT NULL, needs INTEGER NOT NULL, current_at INTEGER NOT NULL, used_at INTEGER NOT NULL, awake INTEGER NOT NULL
) STRICT;
CREATE TABLE objects (view INTEGER NOT NULL, key TEXT NOT NULL, json BLOB NOT NULL, UNIQUE (view, key)) STRICT;
CREATE TABLE entries (kind TEXT NOT NULL, key BLOB NOT NULL, value BLOB NOT NULL, UNIQUE (kind, key)) STRICT;
INSERT INTO entries VALUES ('right', CAST('who' AS BLOB), CAST('grant' AS BLOB));
PRAGMA user_version = 1; PRAGMA wal_checkpoint(TRUNCATE);`

// format1 returns a database of the first release: as kill -9 leaves it, with the views in its log alone, and closed.
func format1(t *testing.T, then string, views ...content) (killed, closed files) {
	dir := t.TempDir()
	c, err := connect(filepath.Join(dir, "db"), sharedOptions)
	must(t, err)
	must(t, c.script(schema1))
	for i, view := range views {
		digest, _ := json.Marshal(view.describe(scopeOf(""), 0).Digest)
		description := fmt.Sprintf(`{"scope":{"version":"v1","resource":"pods","namespace":"n%d"},"resource":{"kind":"Pod"},"digest":%s,"objects":%d,"bytes":%d,"since":7}`,
			i, digest, len(view), sizeOf(view.records()))
		_, err := c.exec("INSERT INTO views VALUES (?, ?, 10, ?, 1000, 2000, 1)", i+1, description, 20*i)
		must(t, err)
		for key, r := range view {
			_, err := c.exec("INSERT INTO objects VALUES (?, ?, ?)", i+1, key, r.JSON)
			must(t, err)
		}
	}
	must(t, c.script(then))
	killed = filesOf(t, dir)
	must(t, c.close())
	return killed, filesOf(t, dir)
}

func TestFormat1IsMigratedFromWhateverACrashLeft(t *testing.T) {
	views := []content{podsOf("a", 20, 500), podsOf("a", 5, 500)}
	killed, closed := format1(t, "SELECT 1", views...)
	interrupted := files{"db": closed["db"], "db" + copySuffix: closed["db"][:5000]}
	for name, before := range map[string]files{"closed": closed, "hot log": killed, "half a copy": interrupted} {
		for _, key := range []seal.Key{{}, keyOf("right")} {
			t.Run(name, func(t *testing.T) {
				dir := before.restore(t)
				open(t, dir, key, roomy).Close()
				if left := filesOf(t, dir); len(left) != 1 || left.have("secret(") {
					t.Errorf("%d files are left; with plain text: %t", len(left), left.have("secret("))
				}
				s := open(t, dir, key, roomy)
				if len(s.Views.All()) != 2 || s.disk.totals.Load().bodies != 20 || string(s.Entries(Rights)["who"]) != "grant" {
					t.Fatalf("there are %d views, %+v and %q", len(s.Views.All()), s.disk.totals.Load(), s.Entries(Rights))
				}
				for i, v := range s.Views.All() {
					must(t, compare(s, v, views[i]))
					if r := v.Record(); r.Version != 10 || r.Since != 7 || r.Needs() != uint64(20*i) || r.CurrentAt.Unix() != 1000 || r.UsedAt.Unix() != 2000 || !r.Awake {
						t.Errorf("the record is %+v", r)
					}
				}
			})
		}
	}
}

func TestMigrationLeavesOutOnlyADamagedView(t *testing.T) {
	whole := podsOf("a", 3, 100)
	_, before := format1(t, "DELETE FROM objects WHERE view = 1 AND key = 'a/pod-0'", podsOf("a", 9, 100), whole)
	s := open(t, before.restore(t), seal.Key{}, roomy)
	s.Upkeep(0)
	if len(s.Views.All()) != 1 || s.disk.totals.Load().bodies != 3 {
		t.Fatalf("there are %d views and %+v", len(s.Views.All()), s.disk.totals.Load())
	}
	must(t, compare(s, s.Views.All()[0], whole))
}

func TestNewerFormatIsRefusedWithNoFileChanged(t *testing.T) {
	before, _ := format1(t, "PRAGMA user_version = 3")
	dir := before.restore(t)
	if _, err := tryOpen(dir, seal.Key{}, roomy); err == nil || !strings.Contains(err.Error(), "newer release") || !maps.Equal(filesOf(t, dir), before) {
		t.Errorf("the error is %v, or the files have changed", err)
	}
}

func TestZeroedPageNeverGivesAPartAndTheStoreMendsItself(t *testing.T) {
	dir, views := t.TempDir(), map[string]content{"a": podsOf("a", 40, 300), "b": podsOf("b", 2, 9000), "c": podsOf("c", 1, 100)}
	s := open(t, dir, seal.Key{}, roomy)
	for _, namespace := range []string{"a", "b", "c"} {
		fill(t, s, namespace, views[namespace])
	}
	s.Close()
	whole, spared := filesOf(t, dir)["db"], 0
	for at := 0; at < len(whole); at += pageSize {
		t.Run(fmt.Sprint("page ", at/pageSize+1), func(t *testing.T) {
			s := open(t, files{"db": whole[:at] + strings.Repeat("\x00", pageSize) + whole[at+pageSize:]}.restore(t), seal.Key{}, roomy)
			var readable []*View
			for _, v := range s.Views.All() {
				switch err := compare(s, v, views[v.Record().Scope.Namespace]); {
				case err == nil:
					readable = append(readable, v)
				case !errors.Is(err, ErrLost) && !corrupt(err):
					t.Error(err)
				}
			}
			if len(readable) == 2 {
				spared++
			}
			s.Upkeep(0)
			for _, v := range readable {
				must(t, compare(s, v, views[v.Record().Scope.Namespace]))
			}
			for _, v := range s.Views.All() {
				c := views[v.Record().Scope.Namespace]
				must(t, v.Commit(change(v, nil, c)))
				must(t, compare(s, v, c))
			}
			fill(t, s, "d", podsOf("d", 3, 100))
			s.Upkeep(0)
			must(t, s.Health())
		})
	}
	if spared == 0 {
		t.Error("no page costs only one view")
	}
}
