//go:build core

package core

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// expectStored shows that the search for values would find them.
func expectStored(s *site.Site, edge *relay.Edge, values ...string) {
	s.T.Helper()
	if len(s.Files(edge.DataDir).Holding(values...)) == 0 {
		s.T.Fatal("no file has the values")
	}
}

// awaitErased gives a running node the minute that is promised.
func awaitErased(s *site.Site, edge *relay.Edge, values ...string) {
	s.T.Helper()
	began := time.Now()
	for range time.Tick(2 * time.Second) {
		late := time.Since(began) > time.Minute
		holding := s.Files(edge.DataDir).Holding(values...)
		if len(holding) == 0 {
			s.T.Logf("They were gone after %.0f s", time.Since(began).Seconds())
			return
		}
		if late {
			s.T.Fatalf("after a minute, deleted values are still in %q", holding)
		}
	}
}

func TestDeletedSecretIsGoneFromAllFilesWithinAMinute(t *testing.T) {
	s, edge := newRelay(t)
	secrets := s.Bulk("secrets", "secret", 2, 10_000)
	w := follow(s, edge.API, secrets.Collection)
	expectStored(s, edge, secrets.Value(0))
	s.Delete(secrets.Path(0))
	s.ExpectEvents(w, "DELETED "+secrets.Name(0))
	awaitErased(s, edge, secrets.Value(0))
	crashOffline(s, edge)
	expectSame(s, edge.API, secrets.Collection)
}

func TestDeletedSecretIsGoneThoughAnEarlierGetStoredIt(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=100ms")
	secrets := s.Bulk("secrets", "secret", 1, 10_000)
	s.Get(edge.API, secrets.Path(0))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	w := follow(s, edge.API, secrets.Collection)
	expectStored(s, edge, secrets.Value(0))
	s.Delete(secrets.Path(0))
	s.ExpectEvents(w, "DELETED "+secrets.Name(0))
	awaitErased(s, edge, secrets.Value(0))
}

func TestDeletedSecretIsGoneThoughTheNodeCrashesOffline(t *testing.T) {
	s, edge := newRelay(t)
	secrets := s.Bulk("secrets", "secret", 2, 10_000)
	w := follow(s, edge.API, secrets.Collection)
	expectStored(s, edge, secrets.Value(0))
	s.Delete(secrets.Path(0))
	s.ExpectEvents(w, "DELETED "+secrets.Name(0))
	crashOffline(s, edge)
	awaitErased(s, edge, secrets.Value(0))
}

func TestHundredsOfDeletedAndReplacedSecretsAreGoneFromAllFiles(t *testing.T) {
	s, edge := newRelay(t)
	follow(s, edge.API, s.Path("secrets"))
	groups := []site.Bulk{s.Bulk("secrets", "small", 300, 40), s.Bulk("secrets", "medium", 150, 5000), s.Bulk("secrets", "large", 60, 60_000)}
	s.AwaitSame(edge.API, s.Path("secrets"))
	var gone []string
	for _, group := range groups {
		// Every third stays, so that the others leave holes in pages that are still in use.
		s.DoMany(group.Count/3, http.MethodDelete, func(i int) (string, string) { return group.Path(3 * i), "" })
		s.DoMany(group.Count/3, http.MethodPatch, func(i int) (string, string) { return group.Path(3*i + 1), `{"data":{"value":"bmV3"}}` })
		for some := range slices.Chunk(group.Values(), 3) {
			gone = append(gone, some[0], some[1])
		}
	}
	s.AwaitSame(edge.API, s.Path("secrets"))
	awaitErased(s, edge, gone...)
	expectStored(s, edge, groups[2].Value(2))
	crashOffline(s, edge)
	expectSame(s, edge.API, s.Path("secrets"))
}
