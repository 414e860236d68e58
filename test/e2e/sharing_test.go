package e2e

import (
	"fmt"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func awaitApiserverWatches(s *site.Site, crd site.CRD, want float64) {
	s.T.Helper()
	s.AwaitMetric(s.Cluster, want, "apiserver_longrunning_requests", `group="`+crd.Group+`"`, `verb="WATCH"`)
}

func awaitGoroutines(s *site.Site, admin api.Client, most float64) {
	s.T.Helper()
	s.Eventually("the goroutines to end", func() error {
		got := s.Metric(admin, "go_goroutines")
		return site.Expect(got <= most, "%s has %v, and had %v", admin.URL, got, most)
	})
}

func TestWatchersShareViewsAndOneApiserverWatch(t *testing.T) {
	s := newSite(t)
	cloud, crd := s.Cloud("--informer-idle-time=1s"), s.CRD("mice")
	const rbacInformers = 4
	var edges []*relay.Edge
	for i := range 3 {
		edges = append(edges, s.Edge(cloud, fmt.Sprint("edge-", i), "--view-idle-time=1s"))
		// A first read makes what stays for good: the connection, and the caller's right.
		s.Get(edges[i].API, crd.Path)
	}
	s.AwaitMetric(cloud.Admin, rbacInformers, "metarelay_cloud_informers")
	awaitApiserverWatches(s, crd, 0)
	cloudAtRest, edgeAtRest := s.Metric(cloud.Admin, "go_goroutines"), s.Metric(edges[0].Admin, "go_goroutines")

	var watches []*api.Watch
	for _, edge := range edges {
		for range 20 {
			watches = append(watches, s.Watch(edge.API, crd.Path))
		}
		s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views")
	}
	s.Create(crd.Path, "%s", crd.Object("one", ""))
	for _, w := range watches {
		s.ExpectEvents(w, "ADDED one")
	}
	awaitApiserverWatches(s, crd, 1)
	s.AwaitMetric(cloud.Admin, 3, "metarelay_cloud_listeners")

	for _, w := range watches {
		w.Stop()
	}
	awaitApiserverWatches(s, crd, 0)
	s.AwaitMetric(cloud.Admin, rbacInformers, "metarelay_cloud_informers")
	s.AwaitMetric(edges[0].Admin, 1, "metarelay_edge_views", "dormant")
	awaitGoroutines(s, cloud.Admin, cloudAtRest)
	awaitGoroutines(s, edges[0].Admin, edgeAtRest)
}
