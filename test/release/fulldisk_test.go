//go:build release && linux

package release

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func mountSmallDisk(s *site.Site, edge *relay.Edge) {
	s.Must(os.Mkdir(edge.DataDir, 0o700))
	if err := unix.Mount("tmpfs", edge.DataDir, "tmpfs", 0, "size=64m"); err != nil {
		s.T.Skipf("SKIPPED: a small file system needs root: %v", err)
	}
	s.T.Cleanup(func() {
		edge.Kill()
		s.Must(unix.Unmount(edge.DataDir, 0))
	})
}

// fillDisk leaves so many bytes free, and returns the file that takes the rest.
func fillDisk(s *site.Site, dir string, free int64) string {
	s.T.Helper()
	var disk unix.Statfs_t
	s.Must(unix.Statfs(dir, &disk))
	ballast := filepath.Join(dir, "ballast")
	s.Must(os.WriteFile(ballast, make([]byte, int64(disk.Bavail)*int64(disk.Bsize)-free), 0o600)) //nolint:unconvert // the type depends on the architecture
	return ballast
}

func TestMigrationOnADiskThatIsTooFullSaysSoAndLeavesFormat1(t *testing.T) {
	eachMigration(t, mountSmallDisk, func(m *migration) {
		s, edge := m.s, m.edge
		for _, free := range []int64{m.bulk.Bytes() / 2, 0} {
			s.PutFiles(edge.DataDir, m.old)
			ballast := fillDisk(s, edge.DataDir, free)
			m.useToday()
			if edge.Start(s.T.Context()) == nil {
				s.T.Fatalf("with %d bytes free, the edge starts", free)
			}
			if code := edge.Wait(site.Patience); code <= 0 || !strings.Contains(edge.Tail(1), "too full") {
				s.T.Errorf("with %d bytes free, the edge ends with %d and says %s", free, code, edge.Tail(1))
			}
			s.Must(os.Remove(ballast))
			// SQLite may have moved its log into the database, which is the same content.
			changed := slices.DeleteFunc(s.Files(edge.DataDir).Changed(m.old), func(path string) bool {
				return slices.Contains([]string{database, database + "-wal", database + "-shm"}, path)
			})
			if len(changed) > 0 {
				s.T.Errorf("with %d bytes free, the edge changes or leaves %q", free, changed)
			}

			m.useRelease()
			s.Start(edge.Process)
			m.expectServed("by the release, after a migration that had no room")
			edge.Kill()
		}
		m.useToday()
		s.Start(edge.Process)
		m.expectServed("with room")
		m.expectMigrated("with room")
	})
}
