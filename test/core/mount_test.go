//go:build linux

package core

import (
	"slices"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// mountDataDir gives each later run of an edge a mount on its data directory. The mount is in a namespace
// of that process's own, so it ends with the process, however the test ends. So does a loop device.
func mountDataDir(s *site.Site, edge *relay.Edge, options, source string) {
	s.T.Helper()
	const script = `mount -o "$1" "$2" "$3" && shift 3 && exec "$@"`
	mounted := []string{"--mount", "--propagation=private", "sh", "-c", script, "sh", options, source, edge.DataDir}
	if _, err := relay.Run(s.T.Context(), "unshare", append(mounted, "true")...); err != nil {
		s.T.Skipf("SKIPPED: mounting with %q needs root: %v", options, err)
	}
	edge.Args = slices.Concat(mounted, []string{edge.Path}, edge.Args)
	edge.Path = "unshare"
}
