//go:build release

package release

import (
	"encoding/binary"
	"flag"
	"io/fs"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const database = "metarelay.db"

var seed = flag.Uint64("seed", 1, "seed of the moments at which a migration is killed")

// migration is a node without a link, whose directory the first release has filled in format 1.
type migration struct {
	s       *site.Site
	edge    *relay.Edge
	callers *callers
	bulk    site.Bulk
	// old is that directory, with the log that kill -9 leaves behind.
	old site.Files
	// oldArgs run the release, and newArgs today's edge.
	oldArgs, newArgs []string
	encrypted        bool
}

// eachMigration runs a test with and without a key. prepare sees the edge before its first start.
func eachMigration(t *testing.T, prepare func(*site.Site, *relay.Edge), test func(*migration)) {
	t.Parallel()
	for name, encrypted := range map[string]bool{"plain": false, "encrypted": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := site.New(t, plane, released[0].Binaries)
			m := &migration{s: s, edge: s.NewEdge(s.Cloud(), "edge"), encrypted: encrypted}
			if prepare != nil {
				prepare(s, m.edge)
			}
			m.fill()
			test(m)
		})
	}
}

func (m *migration) fill() {
	s := m.s
	s.Start(m.edge.Process)
	m.callers = newCallers(s, m.edge)
	m.bulk = s.Bulk("secrets", "bulk", 200, 40_000)
	s.AwaitSame(m.edge.API, m.bulk.URI)
	m.callers.awaitServed()
	m.edge.Kill()
	m.edge.Link.Cut()
	m.old = s.Files(m.edge.DataDir)
	m.oldArgs = slices.Concat(m.edge.Args, []string{"--token="})
	m.newArgs = m.oldArgs
	if m.encrypted {
		m.newArgs = slices.Concat(m.oldArgs, []string{s.KeyFlag("a key of more than sixteen bytes\n")})
	}
	m.useToday()
}

func (m *migration) useToday() { m.edge.Path, m.edge.Args = today.Edge, m.newArgs }

func (m *migration) useRelease() { m.edge.Path, m.edge.Args = released[0].Edge, m.oldArgs }

func (m *migration) expectServed(when string) {
	s := m.s
	s.T.Helper()
	m.callers.expectServed(when)
	if err := difference(s.Get(m.edge.API, m.bulk.URI), s.Get(s.Cluster, m.bulk.URI)); err != nil {
		s.T.Fatalf("%s: %v", when, err)
	}
}

// expectMigrated stops the edge, and checks that nothing is left of the old files or of an unfinished copy.
func (m *migration) expectMigrated(when string) {
	s := m.s
	s.T.Helper()
	s.Must(m.edge.Stop())
	files := s.Files(m.edge.DataDir)
	if format := formatOf(files); format != 2 {
		s.T.Fatalf("%s, the database has format %d", when, format)
	}
	if beside := files.Bytes() - int64(len(files[database])); beside > m.bulk.Bytes()/8 {
		s.T.Errorf("%s, there are %d bytes beside the database", when, beside)
	}
	if !m.encrypted {
		return
	}
	if holding := files.Holding(slices.Concat(m.bulk.Values(), m.old.Keys(), []string{site.PrivateKeyHeader})...); len(holding) > 0 {
		s.T.Errorf("%s, values or keys can be read in %q", when, holding)
	}
}

// formatOf reads user_version from the header of a database that was closed.
func formatOf(files site.Files) uint32 { return binary.BigEndian.Uint32(files[database][60:]) }

func TestMigrationNeedsNoLink(t *testing.T) {
	eachMigration(t, nil, func(m *migration) {
		m.s.Start(m.edge.Process)
		m.expectServed("at the first start")
		m.s.Crash(m.edge.Process)
		m.expectServed("at the second start")
		m.expectMigrated("after two starts")
		m.s.Start(m.edge.Process)
		m.s.Mend(m.edge)
	})
}

func TestMigrationSurvivesKillAtAnyMoment(t *testing.T) {
	const rounds = 10
	eachMigration(t, nil, func(m *migration) {
		s, random := m.s, rand.New(rand.NewPCG(*seed, 1))
		m.launchUntilCopying()
		began := time.Now()
		s.Until("the edge to be ready", func() bool { return m.edge.Ready(s.T.Context()) == nil })
		takes := time.Since(began)
		m.edge.Kill()

		var interrupted int
		for round := range rounds {
			s.PutFiles(m.edge.DataDir, m.old)
			m.launchUntilCopying()
			// Each round has its own tenth of the migration.
			time.Sleep((time.Duration(round)*takes + time.Duration(random.Int64N(int64(takes)))) / rounds)
			m.edge.Kill()
			if m.copying() {
				interrupted++
			}
			// The next start is killed too, as it clears up or starts over.
			s.Must(m.edge.Launch())
			time.Sleep(time.Duration(random.Int64N(int64(takes))))
			s.Crash(m.edge.Process)
			m.expectServed("after a killed migration")
			m.expectMigrated("after a killed migration")
		}
		s.T.Logf("With seed %d, %d of %d kills left an unfinished copy. A migration takes %s", *seed, interrupted, rounds, takes)
		if interrupted == 0 {
			s.T.Error("no kill came during a migration")
		}
		s.Start(m.edge.Process)
		s.Mend(m.edge)
	})
}

// launchUntilCopying returns as soon as the migration has begun to write.
func (m *migration) launchUntilCopying() {
	m.s.T.Helper()
	m.s.Must(m.edge.Launch())
	for deadline := time.Now().Add(site.Patience); !m.copying(); time.Sleep(time.Millisecond) {
		if !m.edge.Running() || time.Now().After(deadline) {
			m.s.T.Fatal("the edge has not begun a new database")
		}
	}
}

// copying says whether there is a database file that the release did not leave.
func (m *migration) copying() bool {
	entries, err := os.ReadDir(m.edge.DataDir)
	m.s.Must(err)
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		_, old := m.old[entry.Name()]
		return !old && strings.Contains(entry.Name(), ".db")
	})
}
