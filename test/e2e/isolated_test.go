package e2e

import (
	"context"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// limitedCloud returns the kubeconfig of a cloud that may read only the core group and CRDs' definitions.
func limitedCloud(s *site.Site) (kubeconfig, user string) {
	account := s.Account("cloud")
	s.Allow(account.User, true, site.Rule("", "*", "get,list,watch,create"), site.Rule("apiextensions.k8s.io", "*", "get"),
		site.Rule("authentication.k8s.io,authorization.k8s.io", "*", "create"))
	s.Eventually("the cloud's rights", func() error { return s.Cluster.As(account.Token).Get(s.T.Context(), s.Path("secrets")).Err() })
	return s.Kubeconfig("cloud", s.Cluster.As(account.Token)), account.User
}

func TestOneRequestsFailureDisturbsNoOther(t *testing.T) {
	s := newSite(t)
	kubeconfig, cloudUser := limitedCloud(s)
	cloud := s.CloudAs(kubeconfig)
	edge, ctx := s.Edge(cloud, "edge"), t.Context()
	bystander := s.Watch(edge.API, s.Path("configmaps"))

	for _, missing := range []string{"/api/v1/nothings", "/apis/no.example.com/v1/things", "/apis/apps/v9/deployments", s.Path("nothings/one")} {
		s.ExpectStatus(edge.API.Get(ctx, missing), http.StatusNotFound)
		s.ExpectStatus(edge.API.Get(ctx, missing+"?watch=true"), http.StatusNotFound)
	}
	for _, malformed := range []string{"labelSelector=a%3D%3D%3Db", "labelSelector=a+in+(", "fieldSelector=nonsense", "fieldSelector=no.such%3Dfield", "labelSelector=%ff%00"} {
		s.ExpectStatus(edge.API.Get(ctx, s.Path("configmaps?"+malformed)), http.StatusBadRequest)
		s.ExpectStatus(edge.API.Get(ctx, s.Path("configmaps?watch=true&"+malformed)), http.StatusBadRequest)
	}

	crd := s.CRD("mice")
	s.Create(crd.Path, "%s", crd.Object("one", ""))
	s.ExpectNames(edge.API, crd.Path, "one")
	s.AwaitLog(cloud, "metarelay-cloud needs permission to list and watch mice."+crd.Group)
	s.Allow(cloudUser, true, site.Rule(crd.Group, "mice", "list"))
	s.ExpectNames(edge.API, crd.Path, "one")
	s.Allow(cloudUser, true, site.Rule(crd.Group, "mice", "watch"))
	s.AwaitView(edge, crd.Path, "live")

	doomed := s.Watch(edge.API, crd.Path)
	s.Delete(crd.Definition)
	s.Until("the watch to end", doomed.Ended)
	s.ExpectEvents(doomed, "ADDED one", "DELETED one")
	s.ExpectStatus(edge.API.Get(ctx, crd.Path), http.StatusNotFound)
	s.CRD("mice")
	s.Create(crd.Path, "%s", crd.Object("two", ""))
	s.AwaitSame(edge.API, crd.Path)

	s.ConfigMap("still-here")
	s.ExpectEvents(bystander, "ADDED still-here")
}

func TestHeapAndGoroutinesLevelOffUnderChurn(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge", "--view-idle-time=20ms")
	writes := &workload.Workload{Client: s.Cluster, Collection: s.Path("configmaps"), Objects: 10, Random: newRandom(6)}
	churn := func() {
		var clients []api.Client
		for round := range 40 {
			ctx, cancel := context.WithCancel(t.Context())
			client := api.New(edge.API.URL, edge.API.Token)
			for _, query := range workload.Selectors[1:] {
				_, err := client.Watch(ctx, writes.Collection+"?"+query)
				s.Must(err)
				s.Must(writes.Step(ctx).Err())
			}
			if round%20 == 0 {
				edge.Link.Drop()
			}
			cancel()
			clients = append(clients, client)
			s.Eventually("the link", func() error { return edge.API.Get(t.Context(), "/openapi/v3").Err() })
		}
		s.AwaitMetric(cloud.Admin, 0, "metarelay_cloud_listeners")
		s.AwaitMetric(edge.Admin, 0, "metarelay_edge_watchers")
		for _, client := range clients {
			client.HTTP.CloseIdleConnections()
		}
	}
	churn()
	for _, admin := range []api.Client{cloud.Admin, edge.Admin} {
		goroutines, heap := s.Metric(admin, "go_goroutines"), s.Metric(admin, "go_memstats_next_gc_bytes")
		churn()
		awaitGoroutines(s, admin, goroutines+2)
		// The target of the next collection is twice the live heap.
		if now := s.Metric(admin, "go_memstats_next_gc_bytes"); now > heap+16<<20 {
			t.Errorf("%s: the heap's target grew from %v to %v", admin.URL, heap, now)
		}
	}
}
