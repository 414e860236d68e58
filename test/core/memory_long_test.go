//go:build core && linux

package core

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const defaultBudgetMiB = 64

// newHeavyRelay has a cluster of its own, and runs before the parallel tests, whose clocks it would disturb.
func newHeavyRelay(t *testing.T, edgeFlags ...string) (*site.Site, *relay.Edge) {
	s := site.New(t, nil, binaries)
	return s, s.Edge(newCloud(s), "edge", edgeFlags...)
}

func TestFourCurlsOf160MBOfSecretsStayWithinTheMemoryBudget(t *testing.T) {
	s, edge := newHeavyRelay(t)
	curlFourTimes(s, edge, s.Bulk("secrets", "large", 320, 500_000))
	expectWithinMemory(s, edge, defaultBudgetMiB)
}

func TestTwoSleepingViewsOf200MBAreServedAfterACrashOffline(t *testing.T) {
	s, edge := newHeavyRelay(t, "--view-idle-time=1s")
	views := []site.Bulk{s.Bulk("secrets", "first", 400, 500_000), s.Bulk("configmaps", "second", 400, 500_000)}
	for _, view := range views {
		s.Must(s.ScanBulk(edge.API, view.URI, view, view.Bytes()))
		s.AwaitView(edge, view.URI, "dormant")
	}
	crashOffline(s, edge)
	for _, view := range views {
		s.Must(s.ScanBulk(edge.API, view.URI, view, view.Bytes()))
	}
	expectWithinMemory(s, edge, defaultBudgetMiB)
}

func TestHistoriesOfManyWatchedNamesShareTheMemoryBudget(t *testing.T) {
	const updates = 48
	s, edge := newHeavyRelay(t, "--memory-budget=16Mi")
	maps := s.Bulk("configmaps", "watched", 30, 100_000)
	watches := make([]*api.Watch, maps.Count)
	for i := range watches {
		watches[i] = follow(s, edge.API, maps.Collection+"?fieldSelector=metadata.name%3D"+maps.Name(i))
	}
	for round := range updates {
		s.DoMany(maps.Count, http.MethodPatch, func(i int) (string, string) {
			return maps.Path(i), fmt.Sprintf(`{"data":{"round":"%d"}}`, round)
		})
		for _, w := range watches {
			s.Until("each watcher to have the update", func() bool { return len(w.Changes()) == round+1 })
		}
	}
	s.AwaitMetric(edge.Admin, float64(maps.Count), "metarelay_edge_views", "live")
	expectWithinMemory(s, edge, 16)
}
