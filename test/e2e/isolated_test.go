package e2e

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/simnode"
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
	edge, ctx := s.Edge(s.CloudAs(kubeconfig), "edge"), t.Context()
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
	s.ExpectStatus(edge.API.Get(ctx, crd.Path), http.StatusForbidden, "metarelay-cloud needs permission to list and watch mice."+crd.Group, cloudUser)
	s.Allow(cloudUser, true, site.Rule(crd.Group, "mice", "list"))
	s.Eventually("the missing verb to be named", func() error {
		answer := edge.API.Get(ctx, crd.Path)
		return site.Expect(answer.Code == http.StatusForbidden && strings.Contains(answer.Get("message").Str, "cannot watch"), "got %s", answer)
	})
	s.Allow(cloudUser, true, site.Rule(crd.Group, "mice", "watch"))
	s.AwaitSame(edge.API, crd.Path)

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

func TestStalledNodeAndWatcherHoldNobodyUp(t *testing.T) {
	s := newCluster(t)
	s.Binaries = plainBinaries
	cloud := s.Cloud()
	healthy, stalled := s.Edge(cloud, "healthy"), s.Edge(cloud, "stalled")
	maps := s.Path("configmaps")
	s.ConfigMap("big")
	s.ConfigMap("small")
	behind := s.Watch(stalled.API, maps)
	reading := s.Watch(healthy.API, maps)
	// This client is on the same node as one that reads. It takes just enough not to be dropped, however busy the machine.
	asleep, err := api.New(healthy.API.URL, healthy.API.Token).Open(t.Context(), http.MethodGet, maps+"?watch=true", "")
	s.Must(err)
	defer asleep.Body.Close()
	var taken []api.Event
	lines := bufio.NewReader(asleep.Body)
	takeOne := func() bool {
		line, err := lines.ReadBytes('\n')
		if err == nil {
			taken = append(taken, api.ParseEvent(line))
		}
		return err == nil
	}
	takeOne()
	takeOne()

	const size = 1_000_000
	noise, want := workload.Noise(newRandom(5), 2*size), []string{"ADDED big", "ADDED small"}
	// A trickle keeps the link alive, however long a busy machine takes to fill its backlog.
	stalled.Link.Set(faultlink.Conditions{BitsPerSecond: 256_000})
	for i := range 90 {
		s.Do(s.Cluster, http.MethodPatch, maps+"/big", `{"data":{"value":"`+noise[i%2*size:][:size]+`"}}`)
		want = append(want, "MODIFIED big")
		if s.Metric(cloud.Admin, "metarelay_cloud_drops_total", `"backlog"`) > 0 {
			stalled.Link.Mend()
		}
		if i%15 == 14 {
			takeOne()
		}
	}
	last := s.SetValue("small", "last").Version()
	s.ExpectEvents(reading, append(want, "MODIFIED small")...)
	if s.Metric(cloud.Admin, "metarelay_cloud_drops_total", `"backlog"`) == 0 {
		t.Error("the cloud kept the stalled node's whole backlog")
	}
	s.Until("the stalled node's watch to converge", func() bool { events := behind.Changes(); return events[len(events)-1].Version == last })
	if len(behind.Changes()) >= len(want) {
		t.Error("the stalled node got every event, not the difference")
	}

	for open := true; open && taken[len(taken)-1].Version != last; {
		open = takeOne()
	}
	// It falls off the log, unless the writes were so slow that its bodies left the disk first. Then it has gone on at the apiserver.
	want = append(want, "MODIFIED small")
	if end := len(taken) - 1; taken[end].Type == "ERROR" && taken[end].Get("code").Int() == http.StatusGone {
		taken, want = taken[:end], want[:end]
	}
	if !slices.Equal(site.Summary(taken), want) {
		t.Errorf("the sleeping watcher got %v, want every event, or every event up to a 410", taken)
	}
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

func TestBurstReachesManyNodesWithoutApiserverCalls(t *testing.T) {
	s := newCluster(t)
	const services, nodes = 2000, 40
	random, names := newRandom(7), make([]string, services)
	s.CreateMany(s.Path("services"), services, func(i int) string {
		object := workload.Service(random, i)
		names[i] = api.Answer{Body: []byte(object)}.Get("metadata.name").Str
		return object
	})
	cloud := s.Cloud()
	watch := s.Watch(s.Edge(cloud, "edge").API, s.Path("services"))
	var simulated []*simnode.View
	for i := range nodes - 1 {
		simulated = append(simulated, subscribe(s, s.SimulatedNode(cloud, fmt.Sprint("node-", i)), s.Cluster.Token, namespaced(s, "services")))
	}
	calls := func() float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `resource="services"`, `verb="LIST"`) +
			s.Metric(s.Cluster, "apiserver_request_total", `resource="services"`, `verb="GET"`) +
			s.Metric(s.Cluster, "apiserver_request_total", `resource="subjectaccessreviews"`)
	}
	before := calls()
	s.DoMany(services, http.MethodPatch, func(i int) (string, string) {
		return s.Path("services/" + names[i]), `{"metadata":{"labels":{"release":"two"}}}`
	})
	s.Until("the real node's events", func() bool { return len(watch.Changes()) == 2*services })
	for _, view := range simulated {
		s.Until("a simulated node's events", func() bool { return view.Changes() == services })
	}
	s.AwaitMetric(cloud.Admin, nodes, "metarelay_cloud_nodes")
	if made := calls() - before; made > 20 {
		t.Errorf("%v calls to the apiserver for %d deliveries", made, services*nodes)
	}
}
