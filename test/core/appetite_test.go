package core

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// manyLabels are JSON members of about 70 bytes each. An index holds them, so a few objects fill it.
func manyLabels(count int) []string {
	labels := make([]string, count)
	for i := range labels {
		labels[i] = fmt.Sprintf(`"label-%d":%q`, i, strings.Repeat("v", 56))
	}
	return labels
}

func awaitAllDormant(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	s.Until("every view to sleep", func() bool {
		return len(s.Get(edge.Admin, "/status").Get(`views.#(state!="dormant")#`).Array()) == 0
	})
}

func TestLongSelectorsTakeNothingFromAnothersLiveView(t *testing.T) {
	const budget = 4 << 20
	s, edge := newRelay(t, fmt.Sprint("--memory-budget=", budget))
	kept := s.Bulk("configmaps", "kept", 1, 100)
	modest, greedy := reader(s, edge, "modest"), reader(s, edge, "greedy")
	w := follow(s, modest, kept.URI)
	terms := make([]string, 1000)
	for i := range terms {
		terms[i] = fmt.Sprintf("%s-%d!=value", strings.Repeat("k", 40), i)
	}
	for i := range 8 {
		s.Get(greedy, api.Query(kept.Collection, "labelSelector=%s", url.QueryEscape(fmt.Sprintf("n=%d,%s", i, strings.Join(terms, ",")))))
	}
	if counted := s.Metric(edge.Admin, "metarelay_edge_memory_bytes"); counted > budget {
		t.Errorf("the edge counts %.0f bytes against a budget of %d", counted, budget)
	}
	s.Create(kept.Collection, "%s", kept.Object(1))
	s.ExpectEvents(w, "ADDED "+kept.Name(1))
	s.Cut(edge)
	expectSame(s, modest, kept.URI)
}

func TestWatchedViewGrowsAtTheCostOfAnUnreadOne(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=1Mi")
	kept, once := s.Bulk("configmaps", "kept", 3, 100_000), s.Bulk("configmaps", "once", 6, 100_000)
	modest, greedy := reader(s, edge, "modest"), reader(s, edge, "greedy")
	w := follow(s, modest, kept.URI)
	expectSame(s, greedy, once.URI)
	s.Create(kept.Collection, "%s", kept.Object(3))
	s.ExpectEvents(w, "ADDED "+kept.Name(3))
	s.Cut(edge)
	expectSame(s, modest, kept.URI)
}

func TestAbsentNamesEvictNoViewThatHoldsSomething(t *testing.T) {
	s, edge := newRelay(t, "--memory-budget=1Mi", "--view-idle-time=1s")
	kept := s.Bulk("configmaps", "kept", 1, 100)
	modest, greedy := reader(s, edge, "modest"), reader(s, edge, "greedy")
	expectSame(s, modest, kept.URI)
	awaitAllDormant(s, edge)
	for i := range 140 {
		s.ExpectStatus(greedy.Get(t.Context(), fmt.Sprint(kept.Collection, "/absent-", i)), http.StatusNotFound)
	}
	s.Cut(edge)
	expectSame(s, modest, kept.URI)
}

func TestOfflineWatchEvictsNothing(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=400k", "--view-idle-time=1s")
	maps, secret := s.Bulk("configmaps", "many", 100, 3000), s.Bulk("secrets", "one", 1, 12_000)
	expectSame(s, edge.API, secret.URI)
	expectSame(s, edge.API, maps.Collection)
	awaitAllDormant(s, edge)
	s.Cut(edge)
	s.Watch(edge.API, maps.URI)
	expectSame(s, edge.API, maps.Collection)
	expectSame(s, edge.API, secret.URI)
}

func TestViewsWhoseIndexesDoNotFitTogetherAreServedInTurnOffline(t *testing.T) {
	s, edge := newRelay(t, "--memory-budget=1Mi", "--view-idle-time=1s")
	var uris []string
	for _, group := range []string{"a", "b"} {
		for i := range 15 {
			s.ConfigMap(fmt.Sprint(group, i), append(manyLabels(270), fmt.Sprintf(`"group":%q`, group))...)
		}
		uris = append(uris, s.Path("configmaps?labelSelector=group%3D"+group))
	}
	for _, uri := range uris {
		s.AwaitSame(edge.API, uri)
		s.AwaitView(edge, uri, "dormant")
	}
	edge.Args = append(edge.Args, "--view-idle-time=5m")
	crashOffline(s, edge)
	for _, uri := range uris {
		expectSame(s, edge.API, uri)
	}
}

func TestLabelsOfASharedObjectCountAgainstTheDiskBudget(t *testing.T) {
	const budget = 300_000
	s, edge := newRelay(t, fmt.Sprint("--disk-budget=", budget))
	s.ConfigMap("labelled", manyLabels(1000)...)
	for i := range 30 {
		s.Get(edge.API, s.Path(fmt.Sprint("configmaps?labelSelector=label-", i)))
	}
	expectStoredAtMost(s, edge, 3*budget)
}

func TestWatchFromNowFetchesNoLargeCollection(t *testing.T) {
	s, edge := newRelay(t)
	maps := s.Bulk("configmaps", "large", 10, 100_000)
	crossed := crossing(edge, func() {
		s.Watch(edge.API, api.Query(maps.URI, "sendInitialEvents=false&resourceVersionMatch=NotOlderThan"))
	})
	if crossed > 256_000 {
		t.Errorf("%d bytes crossed for a watch without events", crossed)
	}
}

func TestCheapWritesLeaveADormantViewServedWhateverTheRefreshBudget(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=1s", "--refresh-budget=16k")
	s.ConfigMap("own")
	own := s.Path("configmaps/own")
	s.Get(edge.API, own)
	awaitAllDormant(s, edge)
	for i := range 40 {
		s.Do(edge.API, http.MethodPatch, own, fmt.Sprintf(`{"data":{"value":"%d"}}`, i))
	}
	s.Cut(edge)
	if value := s.Get(edge.API, own).Get("data.value").Str; value != "39" {
		t.Errorf("the value is %q", value)
	}
}

func TestDeletingACollectionLeavesOtherNamesServed(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=1s")
	maps := s.Bulk("configmaps", "kept", 25, 100)
	for i := range maps.Count {
		s.Get(edge.API, maps.Path(i))
	}
	awaitAllDormant(s, edge)
	s.ConfigMap("finished", `"job":"finished"`)
	s.Do(edge.API, http.MethodDelete, s.Path("configmaps?labelSelector=job"), "")
	s.Cut(edge)
	for i := range maps.Count {
		s.Get(edge.API, maps.Path(i))
	}
}
