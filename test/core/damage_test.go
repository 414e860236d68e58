package core

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const database, pageSize = "metarelay.db", 4096

// newStoppedNode has stored six views that share no object, and has no link.
func newStoppedNode(t *testing.T) (*site.Site, *relay.Edge, []site.Bulk) {
	s, edge := newRelay(t)
	views := make([]site.Bulk, 6)
	for i := range views {
		views[i] = s.Bulk("configmaps", fmt.Sprint("view", i), 4, 20_000)
		s.AwaitSame(edge.API, views[i].URI)
	}
	s.Must(edge.Stop())
	edge.Link.Cut()
	return s, edge, views
}

func withZeroedPage(files site.Files, page int) site.Files {
	damaged := maps.Clone(files)
	damaged[database] = bytes.Clone(files[database])
	clear(damaged[database][page*pageSize:][:pageSize])
	return damaged
}

func TestZeroedPageCostsOnlyTheViewThatItHits(t *testing.T) {
	s, edge, views := newStoppedNode(t)
	files, hit := s.Files(edge.DataDir), views[2]
	// The last object of its view: a list that streams meets it when it has begun to answer.
	value := hit.Value(hit.Count - 1)
	at := max(bytes.Index(files[database], []byte(value[10_000:][:16])), bytes.Index(files[database], []byte(value[11_000:][:16])))
	if at < 0 {
		t.Fatal("the value is not in the database")
	}
	s.PutFiles(edge.DataDir, withZeroedPage(files, at/pageSize))
	s.Start(edge.Process)
	s.ExpectStatus(edge.API.Get(t.Context(), hit.URI), http.StatusServiceUnavailable)
	for _, view := range views {
		if view != hit {
			expectSame(s, edge.API, view.URI)
		}
	}
	s.Mend(edge)
	expectSame(s, edge.API, hit.URI)
	s.AwaitView(edge, hit.URI, "live")
	crashOffline(s, edge)
	for _, view := range views {
		expectSame(s, edge.API, view.URI)
	}
}

func TestNoZeroedPageLeadsToAPartialAnswer(t *testing.T) {
	s, edge, views := newStoppedNode(t)
	files := s.Files(edge.DataDir)
	// The first pages are the tables' roots.
	pages := append([]int{0, 1, 2, 3, 4, 5, 6, 7}, newRandom().Perm(len(files[database]) / pageSize)[:8]...)
	var served int
	for _, page := range pages {
		s.PutFiles(edge.DataDir, withZeroedPage(files, page))
		s.Start(edge.Process)
		for _, view := range views {
			answer := edge.API.Get(t.Context(), view.URI)
			if answer.Get("items").Raw == s.Get(s.Cluster, view.URI).Get("items").Raw {
				served++
			} else if answer.Get("kind").Str != "Status" || answer.Code == http.StatusNotFound {
				t.Errorf("without page %d, %s is %.200s", page, view.URI, answer)
			}
		}
		edge.Kill()
	}
	if served < len(pages)*len(views)/3 {
		t.Errorf("only %d lists of %d were served", served, len(pages)*len(views))
	}
}

// expectServedWithComplaint starts a node that has stored the ConfigMap "a", offline.
func expectServedWithComplaint(s *site.Site, edge *relay.Edge, complaint string) {
	s.T.Helper()
	edge.Link.Cut()
	s.Start(edge.Process)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	s.Get(edge.API, s.Path("configmaps/a"))
	awaitComplaint(s, edge, complaint)
	shown, err := relay.Run(s.T.Context(), binaries.Edge, "status", "--admin-listen="+strings.TrimPrefix(edge.Admin.URL, "http://"))
	if said := fmt.Sprint(shown, err); !strings.Contains(said, complaint) {
		s.T.Errorf("the status does not say %q:\n%s", complaint, said)
	}
}

func TestNodeWithADamagedIdentityServesAndSaysSo(t *testing.T) {
	t.Parallel()
	empty := func([]byte) []byte { return nil }
	start := func(content []byte) []byte { return content[:len(content)/4] }
	for name, damage := range map[string]struct {
		file string
		to   func([]byte) []byte
	}{
		"empty certificate": {"node.crt", empty}, "cut certificate": {"node.crt", start},
		"empty key": {"node.key", empty}, "cut key": {"node.key", start},
	} {
		t.Run(name, func(t *testing.T) {
			s, edge := newRelay(t)
			s.ConfigMap("a")
			s.Get(edge.API, s.Path("configmaps"))
			edge.Kill()
			s.Must(os.WriteFile(filepath.Join(edge.DataDir, damage.file), damage.to(s.Files(edge.DataDir)[damage.file]), 0o600))
			expectServedWithComplaint(s, edge, damage.file)
		})
	}
}
