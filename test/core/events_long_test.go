//go:build core

package core

import (
	"fmt"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// For two seconds, the apiserver puts Events with this lifetime on one etcd lease.
const eventLifetime = "--event-ttl=40s"

func TestEventsThatExpireTogetherAreDeletedAtOneVersion(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries, eventLifetime)
	edge, events := s.Edge(newCloud(s), "edge"), s.Path("events")
	direct := follow(s, s.Cluster, events)
	relayed := follow(s, edge.API, events)
	s.CreateMany(events, 3, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":"e%d"},"involvedObject":{"kind":"Pod","namespace":%q,"name":"p"}}`, i, s.Namespace)
	})
	s.Until("the Events to expire", func() bool { return len(direct.Changes()) == 6 })
	want := direct.Changes()
	if want[3].Version != want[5].Version {
		t.Fatalf("the Events were not on one lease: %v", want)
	}
	if got := s.ExpectEvents(relayed, site.Summary(want)...); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if restores := s.Metric(edge.Admin, "metarelay_edge_restores_total"); restores != 0 || relayed.Ended() {
		t.Errorf("%v restores; the watch has ended: %v", restores, relayed.Ended())
	}

	crashOffline(s, edge)
	s.ExpectNames(edge.API, events, "")
	resumed := s.Watch(edge.API, api.Query(events, "resourceVersion=%d", want[5].Version))
	s.Mend(edge)
	s.Create(events, `{"metadata":{"name":"next"},"involvedObject":{"kind":"Pod","namespace":%q,"name":"p"}}`, s.Namespace)
	s.ExpectEvents(resumed, "ADDED next")
}
