package core

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func expectViewBytesAtMost(s *site.Site, edge *relay.Edge, most int64) {
	s.T.Helper()
	if counted := s.Metric(edge.Admin, "metarelay_edge_view_bytes"); counted <= 0 || counted > float64(most) {
		s.T.Fatalf("the views take %.0f bytes, want at most %d", counted, most)
	}
}

func expectStoredAtMost(s *site.Site, edge *relay.Edge, most int64) {
	s.T.Helper()
	if stored := storedBytes(s, edge); stored > most {
		s.T.Fatalf("the files take %d bytes, want at most %d", stored, most)
	}
}

func TestGetsFromASelectedViewStayWithinTheDiskBudget(t *testing.T) {
	const budget = 1_300_000
	s, edge := newRelay(t, fmt.Sprint("--disk-budget=", budget))
	maps := s.Bulk("configmaps", "held", 100, 10_000)
	follow(s, edge.API, maps.URI)
	for i := range maps.Count {
		if s.Get(edge.API, maps.Path(i)).Get("data.value").Str != maps.Value(i) {
			t.Fatalf("%s has another value", maps.Name(i))
		}
	}
	expectViewBytesAtMost(s, edge, budget)
	s.Cut(edge)
	expectSame(s, edge.API, maps.URI)
	expectStoredAtMost(s, edge, 2*budget)
}

func TestGetsOfObjectsThatPassThroughAViewStayWithinTheDiskBudget(t *testing.T) {
	const budget = 400_000
	s, edge := newRelay(t, fmt.Sprint("--disk-budget=", budget))
	maps := s.Bulk("configmaps", "passing", 0, 60_000)
	w := follow(s, edge.API, maps.URI)
	for i := range 40 {
		s.Create(maps.Collection, "%s", maps.Object(i))
		s.Until("the object to come", func() bool { return len(w.Changes()) == 2*i+1 })
		s.Get(edge.API, maps.Path(i))
		s.Patch(maps.Path(i), `{"metadata":{"labels":null}}`)
		s.Until("the object to go", func() bool { return len(w.Changes()) == 2*i+2 })
		expectViewBytesAtMost(s, edge, budget)
	}
	expectStoredAtMost(s, edge, 3*budget)
}

func TestOverlappingViewsHoldEachBodyOnce(t *testing.T) {
	s, edge := newRelay(t)
	maps := s.Bulk("configmaps", "shared", 20, 50_000)
	// None of them contains one that is read after it.
	uris := []string{maps.URI, maps.Collection + "?labelSelector=mark", maps.Collection + "?labelSelector=!other", maps.Collection}
	for _, uri := range uris {
		expectSame(s, edge.API, uri)
	}
	expectViewBytesAtMost(s, edge, maps.Bytes()*5/4)
	crashOffline(s, edge)
	for _, uri := range uris {
		expectSame(s, edge.API, uri)
	}
	expectStoredAtMost(s, edge, 2*maps.Bytes())
}

func TestWhatDoesNotFitIsForwardedAndNotFetchedInVain(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=2Mi")
	watched := s.Bulk("configmaps", "watched", 12, 100_000)
	follow(s, edge.API, watched.URI)
	for _, more := range []site.Bulk{s.Bulk("configmaps", "more", 12, 100_000), s.Bulk("secrets", "still-more", 10, 100_000)} {
		for range 2 {
			if crossed := crossing(edge, func() { expectSame(s, edge.API, more.URI) }); crossed > more.Bytes()*11/10 {
				t.Errorf("%d bytes crossed for a list of %d", crossed, more.Bytes())
			}
		}
		w := follow(s, edge.API, more.URI)
		s.Delete(more.Path(0))
		s.ExpectEvents(w, "DELETED "+more.Name(0))
	}
	expectViewBytesAtMost(s, edge, 2<<20)
	s.Cut(edge)
	expectSame(s, edge.API, watched.URI)
}

func TestCallerIsAnsweredWhenAnothersViewFillsTheBudget(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=400k")
	filling := s.Bulk("configmaps", "filling", 6, 60_000)
	follow(s, reader(s, edge, "greedy"), filling.URI)
	s.AwaitView(edge, filling.URI, "live")

	modest := s.Bulk("configmaps", "modest", 0, 40_000)
	s.Do(edge.API, http.MethodPost, modest.Collection, modest.Object(0))
	if s.Get(edge.API, modest.Path(0)).Get("data.value").Str != modest.Value(0) {
		t.Error("the get has another value")
	}
	expectSame(s, edge.API, modest.URI)
	awaitComplaint(s, edge, "--disk-budget")
	expectViewBytesAtMost(s, edge, 400_000)
	s.Cut(edge)
	expectSame(s, edge.API, filling.URI)
}

func TestOneCallersListsEvictNoLiveViewOfAnothers(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=1Mi")
	modest, greedy := reader(s, edge, "modest"), reader(s, edge, "greedy")
	kept := s.Bulk("configmaps", "kept", 3, 100_000)
	expectSame(s, modest, kept.URI)
	for i := range 3 {
		expectSame(s, greedy, s.Bulk("configmaps", fmt.Sprint("wanted", i), 4, 100_000).URI)
	}
	s.Cut(edge)
	expectSame(s, modest, kept.URI)
}

func TestViewThatOutgrowsTheBudgetBreaksNoWatch(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=1Mi")
	modest, greedy := reader(s, edge, "modest"), reader(s, edge, "greedy")
	kept, growing := s.Bulk("configmaps", "kept", 1, 100_000), s.Bulk("configmaps", "growing", 0, 100_000)
	modestWatch := follow(s, modest, kept.URI)
	greedyWatch := follow(s, greedy, growing.URI)
	var added []string
	for i := range 14 {
		s.Create(growing.Collection, "%s", growing.Object(i))
		added = append(added, "ADDED "+growing.Name(i))
	}
	s.ExpectEvents(greedyWatch, added...)
	expectSame(s, greedy, growing.URI)
	s.Create(kept.Collection, "%s", kept.Object(1))
	s.ExpectEvents(modestWatch, "ADDED "+kept.Name(1))
	s.AwaitView(edge, kept.URI, "live")
	expectViewBytesAtMost(s, edge, 1<<20)
	s.Cut(edge)
	expectSame(s, modest, kept.URI)
}
