//go:build linux

package e2e

import (
	"bytes"
	"database/sql"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	_ "modernc.org/sqlite"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func databaseOf(edge *relay.Edge) string { return filepath.Join(edge.DataDir, "metarelay.db") }

func execSQL(s *site.Site, edge *relay.Edge, statement string) {
	s.T.Helper()
	db, err := sql.Open("sqlite", databaseOf(edge)+"?_pragma=busy_timeout(10000)")
	s.Must(err)
	defer db.Close()
	_, err = db.ExecContext(s.T.Context(), statement)
	s.Must(err)
}

// limitFiles makes every write of the edge beyond a file offset fail, as on a full disk.
func limitFiles(s *site.Site, edge *relay.Edge, size uint64) {
	s.T.Helper()
	s.Must(unix.Prlimit(edge.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil))
}

func TestFailingWritesAreReportedAndOvercome(t *testing.T) {
	s, _, edge := newRelay(t)
	ctx, maps := t.Context(), s.Path("configmaps")
	s.ConfigMap("a")
	w := s.Watch(edge.API, maps)
	s.ExpectEvents(w, "ADDED a")

	limitFiles(s, edge, 16<<10)
	s.ConfigMap("b")
	s.Eventually("health to show it", func() error {
		health := edge.Admin.Get(ctx, "/healthz")
		return site.Expect(!health.OK() && strings.Contains(string(health.Body), "[-]store failed: cannot write"), "got %s", health)
	})
	s.Until("a warning", func() bool { return s.ExpectNames(edge.API, maps, "a").Header.Get("Warning") != "" })
	s.ExpectNames(edge.API, s.Path("secrets"), "")
	s.Get(edge.Admin, "/readyz")

	limitFiles(s, edge, unix.RLIM_INFINITY)
	s.ExpectEvents(w, "ADDED a", "ADDED b")
	s.Eventually("health to recover", func() error { return edge.Admin.Get(ctx, "/healthz").Err() })
	s.Cut(edge)
	s.Crash(edge.Process)
	s.ExpectNames(edge.API, maps, "a b")
}

func TestNodeStartsAndServesOnAFullDisk(t *testing.T) {
	s := newSite(t)
	edge := s.NewEdge(s.Cloud(), "edge")
	s.Must(os.Mkdir(edge.DataDir, 0o700))
	if err := unix.Mount("tmpfs", edge.DataDir, "tmpfs", 0, "size=8m"); err != nil {
		t.Skipf("SKIPPED: a small file system needs root: %v", err)
	}
	t.Cleanup(func() { edge.Kill(); s.Must(unix.Unmount(edge.DataDir, 0)) })
	s.Start(edge.Process)
	s.ConfigMap("a")
	s.AwaitSame(edge.API, s.Path("configmaps"))
	s.Must(edge.Stop())
	ballast := filepath.Join(edge.DataDir, "ballast")
	if os.WriteFile(ballast, make([]byte, 8<<20), 0o600) == nil {
		t.Fatal("the disk is not full")
	}
	s.ConfigMap("b")
	s.Start(edge.Process)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	s.Must(os.Remove(ballast))
	s.AwaitSame(edge.API, s.Path("configmaps"))
}

func TestLostOrCorruptDatabaseIsFilledAgain(t *testing.T) {
	s, _, edge := newRelay(t)
	edge.Args = append(edge.Args, "--token=")
	s.ConfigMap("a")
	overwrite := func(from int) func(string) error {
		return func(path string) error {
			content, err := os.ReadFile(path)
			s.Must(err)
			copy(content[from:], bytes.Repeat([]byte("junk"), len(content)))
			return os.WriteFile(path, content, 0o600)
		}
	}
	for i, damage := range []func(string) error{overwrite(0), overwrite(4096), func(path string) error { return os.Truncate(path, 10_000) }, os.Remove} {
		s.AwaitSame(edge.API, s.Path("configmaps"))
		s.Must(edge.Stop())
		s.Must(damage(databaseOf(edge)))
		s.Start(edge.Process)
		s.AwaitSame(edge.API, s.Path("configmaps"))
		if said := strings.Count(edge.Output(), "The database is corrupt. It was set aside"); said != min(i+1, 3) {
			t.Fatalf("after damage %d the log has said so %d times", i, said)
		}
	}
	_, err := os.Stat(databaseOf(edge) + ".corrupt")
	s.Must(err)
}

const deleteAMember = `DELETE FROM members WHERE key = (SELECT min(key) FROM members)`

func TestResyncRepairsAndCountsDivergence(t *testing.T) {
	s, _, edge := newRelay(t, "--resync-period=200ms")
	s.ConfigMap("a")
	s.ConfigMap("b")
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ExpectEvents(w, "ADDED a", "ADDED b")
	execSQL(s, edge, `UPDATE bodies SET json = zeroblob(length(json))`)
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_divergences_total")
	// The next event comes only after the repair.
	s.ConfigMap("c")
	s.ExpectEvents(w, "ADDED a", "ADDED b", "ADDED c")
	execSQL(s, edge, deleteAMember)
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_divergences_total")
	checks := s.Metric(edge.Admin, "metarelay_edge_resyncs_total")
	s.Until("more checks", func() bool { return s.Metric(edge.Admin, "metarelay_edge_resyncs_total") > checks+1 })
	s.Cut(edge)
	s.Crash(edge.Process)
	s.AwaitSame(edge.API, s.Path("configmaps"))

	// What was damaged while nobody looked is unknown, never served.
	edge.Kill()
	execSQL(s, edge, deleteAMember)
	s.Start(edge.Process)
	s.ExpectStatus(edge.API.Get(t.Context(), s.Path("configmaps")), http.StatusServiceUnavailable)
	s.Mend(edge)
	s.AwaitSame(edge.API, s.Path("configmaps"))
}

func TestDataDirectoryThatIsNotOursIsRefusedUntouched(t *testing.T) {
	s, cloud, edge := newRelay(t)
	expectFailure(s, s.NewEdge(cloud, "second", "--data-dir="+edge.DataDir).Process, "is in use by another metarelay-edge")
	s.Get(edge.API, s.Path("configmaps"))
	s.Must(edge.Stop())
	expectFailure(s, s.NewEdge(cloud, "renamed", "--data-dir="+edge.DataDir).Process, "the data directory belongs to node")

	execSQL(s, edge, "PRAGMA user_version = 999")
	files := func() (all string) {
		paths, err := filepath.Glob(databaseOf(edge) + "*")
		s.Must(err)
		for _, path := range paths {
			content, err := os.ReadFile(path)
			s.Must(err)
			all += path + string(content)
		}
		return all
	}
	before := files()
	expectFailure(s, edge.Process, "it has format 999, from a newer release")
	if files() != before {
		t.Error("the database was changed")
	}
}
