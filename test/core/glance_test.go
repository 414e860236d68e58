package core

import (
	"net/http"
	"net/url"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// allowance is what a read may cost the link beyond twice its size.
const allowance = 256_000

// expectNoBodies checks all that a node has fetched since it started. A download behind the answer would end before the node is idle.
func expectNoBodies(s *site.Site, edge *relay.Edge, direct int) {
	s.T.Helper()
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_views", "stale")
	if crossed := edge.Link.Bytes(); crossed > int64(2*direct+allowance) {
		s.T.Errorf("%d bytes crossed the link, for a read of %d", crossed, direct)
	}
}

func TestGlanceAtALargeCollectionBringsNoBodies(t *testing.T) {
	s := newSite(t)
	cloud, secrets := newCloud(s), s.Bulk("secrets", "large", 100, 20_000)
	for _, glance := range []struct{ name, accept, query, names string }{
		{"table", api.AsTable, "?limit=500", "rows.#.object.metadata.name"},
		{"page", "application/json", "?limit=2", "items.#.metadata.name"},
		{"metadata", api.AsMetadataList, "", "items.#.metadata.name"},
	} {
		t.Run(glance.name, func(t *testing.T) {
			s := s.For(t)
			edge := s.Edge(cloud, glance.name)
			want := s.Get(s.Cluster.With("Accept", glance.accept), secrets.Collection+glance.query)
			got := s.Get(edge.API.With("Accept", glance.accept), secrets.Collection+glance.query)
			if got.Get(glance.names).Raw != want.Get(glance.names).Raw || len(got.Get(glance.names).Array()) == 0 {
				t.Errorf("got %s\nwant %s", got, want)
			}
			expectNoBodies(s, edge, len(want.Body))
			s.Cut(edge)
			s.ExpectStatus(edge.API.Get(t.Context(), secrets.Collection), http.StatusServiceUnavailable)
		})
	}
}

func TestWatchOfALargeCollectionFromNowOnBringsNoBodies(t *testing.T) {
	s, edge := newRelay(t)
	secrets := s.Bulk("secrets", "large", 50, 20_000)
	now := s.Get(s.Cluster, secrets.Collection+"?limit=1").Version()
	w := s.Watch(edge.API, api.Query(secrets.Collection, "resourceVersion=%d", now))
	s.Secret("new")
	events := s.ExpectEvents(w, "ADDED new")
	expectNoBodies(s, edge, len(events[0].Object))
}

func TestSmallCollectionSeenAsATableIsThereOffline(t *testing.T) {
	s, edge := newRelay(t)
	maps, tables := s.Bulk("configmaps", "small", 10, 1000), edge.API.With("Accept", api.AsTable)
	want := s.Get(tables, maps.Collection+"?limit=500").Get("rows.#.cells.0").Raw
	s.AwaitView(edge, maps.Collection, "live")
	crashOffline(s, edge)
	if got := s.Get(tables, maps.Collection+"?limit=500").Get("rows.#.cells.0"); got.Raw != want || len(got.Array()) != maps.Count {
		t.Errorf("the table has %s, and online it had %s", got, want)
	}
	expectSame(s, edge.API, maps.Collection)
}

func TestLargeCollectionPagedToItsEndIsThereOffline(t *testing.T) {
	s, edge := newRelay(t)
	maps := s.Bulk("configmaps", "large", 30, 20_000)
	page := s.Get(edge.API, maps.Collection+"?limit=10")
	seen := page.Get("items.#").Int()
	for page.Get("metadata.continue").Str != "" {
		page = s.Get(edge.API, maps.Collection+"?limit=10&continue="+url.QueryEscape(page.Get("metadata.continue").Str))
		seen += page.Get("items.#").Int()
	}
	if seen != int64(maps.Count) {
		t.Fatalf("the pages have %d objects", seen)
	}
	s.AwaitView(edge, maps.Collection, "live")
	crashOffline(s, edge)
	expectSame(s, edge.API, maps.Collection)
}

func TestMetadataWatchBringsNoBodiesAndWorksOffline(t *testing.T) {
	s, edge := newRelay(t)
	secrets, metadata := s.Bulk("secrets", "large", 2, 300_000), edge.API.With("Accept", api.AsMetadata)
	w := s.Watch(metadata, secrets.Collection)
	s.ExpectEvents(w, "ADDED large-0000", "ADDED large-0001")
	s.Create(secrets.Collection, "%s", secrets.Object(2))
	s.ExpectEvents(w, "ADDED large-0000", "ADDED large-0001", "ADDED large-0002")
	expectNoBodies(s, edge, 0)

	crashOffline(s, edge)
	expectSameMetadata(s, edge, secrets.Collection)
	w = s.Watch(metadata, secrets.Collection)
	if first := s.ExpectEvents(w, "ADDED large-0000", "ADDED large-0001", "ADDED large-0002")[0]; first.Get("kind").Str != "PartialObjectMetadata" {
		t.Errorf("the watch has %.300s", first.Object)
	}
	s.ExpectStatus(edge.API.Get(t.Context(), secrets.Path(0)), http.StatusServiceUnavailable)
	s.Delete(secrets.Path(1))
	s.Mend(edge)
	s.ExpectEvents(w, "ADDED large-0000", "ADDED large-0001", "ADDED large-0002", "DELETED large-0001")
	expectNoBodies(s, edge, 0)
	expectSame(s, edge.API, secrets.Collection)
}

func expectSameMetadata(s *site.Site, edge *relay.Edge, uri string) {
	s.T.Helper()
	got := s.Get(edge.API.With("Accept", api.AsMetadataList), uri)
	want := s.Get(s.Cluster.With("Accept", api.AsMetadataList), uri)
	if got.Get("items.#.metadata").Raw != want.Get("items.#.metadata").Raw {
		s.T.Errorf("got %s\nwant %s", got, want)
	}
}
