//go:build release

package release

import (
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// A copy of the data directory from before the first read stands in for an upgrade that keeps only the node's identity.
func TestCallerAndDownloadChecksFindLostData(t *testing.T) {
	t.Parallel()
	s := site.New(t, plane, released[0].Binaries)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	s.Must(edge.Stop())
	unfilled := filepath.Join(s.Dir, "unfilled")
	s.Must(tools.Run(t.Context(), "", nil, "cp", "-pR", edge.DataDir, unfilled))
	s.Start(edge.Process)
	c := newCallers(s, edge)
	c.awaitServed()

	s.Cut(edge)
	edge.Args = append(edge.Args, "--data-dir="+unfilled)
	s.Crash(edge.Process)
	if c.checkWatcher() == nil {
		t.Error("the watcher passes the check")
	}
	for _, r := range c.reads {
		if r.code == http.StatusOK && c.check(r) == nil {
			t.Errorf("%s, %s passes the check", r.who, r.uri)
		}
	}

	s.Crash(cloud.Process)
	s.Mend(edge)
	c.awaitServed()
	if err := checkNoDownload(s, cloud, edge); err == nil || !strings.Contains(err.Error(), "sent whole") {
		t.Errorf("the check for downloads finds %v", err)
	}
}

func TestCallerCheckFindsOtherContent(t *testing.T) {
	t.Parallel()
	s := site.New(t, plane, released[0].Binaries)
	edge := s.Edge(s.Cloud(), "edge")
	c := newCallers(s, edge)
	c.awaitServed()
	s.Cut(edge)
	s.SetValue("c7", "changed")
	var failed []string
	for _, r := range c.reads {
		if c.check(r) != nil {
			failed = append(failed, r.uri)
		}
	}
	if want := []string{s.Path("configmaps"), s.Path("configmaps/c7")}; !slices.Equal(failed, want) {
		t.Errorf("the check fails for %q, want %q", failed, want)
	}
}
