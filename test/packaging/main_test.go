//go:build packaging

// Package packaging tests what is shipped beside the source: the chart, the
// monitoring files and the builds. Its tests compile much, so they have a target of their own.
package packaging

import (
	"testing"

	"github.com/metarelay/metarelay/test/internal/endtoend"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// build returns the programs as the other tests have them.
func build(t *testing.T) relay.Binaries {
	t.Helper()
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	return binaries
}

// expectRelay checks that a change reaches a watcher on a node.
func expectRelay(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ConfigMap("a")
	s.ExpectEvents(w, "ADDED a")
}

var endToEnd, mainTests, withinANamespace = endtoend.Run, endtoend.Main, endtoend.WithinANamespace
