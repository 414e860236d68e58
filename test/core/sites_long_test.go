//go:build core

package core

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/shops"
	"github.com/metarelay/metarelay/test/internal/site"
)

// openShops puts the nodes a1 and a2 into one shop, and b1 into another.
func openShops(s *site.Site) shops.Shops {
	all := shops.Shops{Site: s}
	all.Node("a1", "a")
	all.Node("a2", "a")
	all.Node("b1", "b")
	all.Service("till")
	all.SetEndpoints("till", "1@a1", "2@a2", "3@b1")
	return all
}

func awaitAddresses(s shops.Shops, c api.Client, uri, want string) {
	s.T.Helper()
	s.Eventually("the endpoints at "+uri, func() error {
		answer := c.Get(s.T.Context(), uri)
		return site.Expect(answer.OK() && shops.Addresses(answer.Body) == want, "they are not %q: %s", want, answer)
	})
}

func expectNoRepairs(s shops.Shops, edge *relay.Edge) {
	s.T.Helper()
	if divergences := s.Metric(edge.Admin, "metarelay_edge_divergences_total"); divergences != 0 {
		s.T.Errorf("%s has had %v views that differed from the cloud's", edge.Name, divergences)
	}
}

// fleet is a model of the nodes' shops and of two Services.
type fleet struct {
	shops     map[string]string
	open      map[string]bool
	endpoints map[string][]string
}

func (f fleet) seenFrom(node, service string) string {
	var seen []string
	for _, endpoint := range f.endpoints[service] {
		if number, on, _ := strings.Cut(endpoint, "@"); f.open[service] || f.shops[on] == f.shops[node] {
			seen = append(seen, number)
		}
	}
	return strings.Join(seen, " ")
}

func TestInformersFollowTheirSitesThroughFailoversAndOutages(t *testing.T) {
	s, random := shops.Shops{Site: newSite(t)}, rand.New(rand.NewPCG(*seed, 0))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	clouds := []*relay.Cloud{newCloud(s.Site), newCloud(s.Site)}
	nodes, services := []string{"n0", "n1", "n2", "n3"}, []string{"till", "stock"}
	model := fleet{map[string]string{}, map[string]bool{}, map[string][]string{}}
	var edges []*relay.Edge
	var informed []*shops.Informed
	for i, node := range nodes {
		edges = append(edges, s.Edge(clouds[i%2], node))
		informed = append(informed, s.Inform(edges[i].API))
		model.shops[node] = pick("a", "b")
		s.Node(node, model.shops[node])
	}
	scatter := func(service string) {
		model.endpoints[service] = nil
		for i := range 1 + random.IntN(4) {
			model.endpoints[service] = append(model.endpoints[service], fmt.Sprint(i+1, "@", pick(nodes...)))
		}
		s.SetEndpoints(service, model.endpoints[service]...)
	}
	for _, service := range services {
		s.Service(service)
		scatter(service)
	}
	change := func() {
		switch node, service := pick(nodes...), pick(services...); random.IntN(6) {
		case 0:
			model.open[service] = !model.open[service]
			s.Annotate(service, map[bool]string{true: "null", false: `"` + shops.Label + `"`}[model.open[service]])
		case 1, 2:
			model.shops[node] = pick("a", "b", "c")
			s.Move(node, model.shops[node])
		default:
			scatter(service)
		}
	}
	for range 60 {
		edge := edges[random.IntN(len(edges))]
		switch random.IntN(15) {
		case 0:
			clouds[0].Kill()
			clouds[1].Kill()
			change()
			s.Start(clouds[0].Process)
			s.Start(clouds[1].Process)
		case 1, 2, 3:
			s.Cut(edge)
			change()
			edge.Link.Retarget(clouds[random.IntN(2)].Address)
			s.Mend(edge)
		default:
			for range 1 + random.IntN(3) {
				change()
			}
		}
		for i, node := range nodes {
			for _, service := range services {
				informed[i].Await(service, model.seenFrom(node, service))
			}
		}
	}
	for _, edge := range edges {
		expectNoRepairs(s, edge)
	}
}

func TestInformersGetAChangeThatNoCloudHasSeen(t *testing.T) {
	plain := newSite(t)
	cloud := newCloud(plain)
	edge := plain.Edge(cloud, "a1")
	s := openShops(plain)
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2")
	for _, step := range []struct {
		change func()
		want   string
	}{
		{func() { s.Move("a1", "b") }, "1 3"},
		{func() { s.Annotate("till", "null") }, "1 2 3"},
		{func() { s.Annotate("till", `"`+shops.Label+`"`) }, "1 3"},
	} {
		cloud.Kill()
		step.change()
		s.Start(cloud.Process)
		informed.Await("till", step.want)
	}
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_restores_total")
}

func TestOtherSitesChangesCostTheLinkNextToNothing(t *testing.T) {
	plain := newSite(t)
	first, second := newCloud(plain), newCloud(plain)
	edge := plain.Edge(first, "a1")
	s := openShops(plain)
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2")

	// Heartbeats and checks go on meanwhile, for however long the changes take.
	const changes, idleBytesPerSecond = 200, 50
	before, began := edge.Link.Bytes(), time.Now()
	for i := range changes {
		s.SetEndpoints("till", "1@a1", "2@a2", fmt.Sprint(3+i%2, "@b1"))
	}
	s.SetEndpoints("till", "1@a1", "3@b1")
	informed.Await("till", "1")
	if crossed := edge.Link.Bytes() - before; crossed > 4000+idleBytesPerSecond*int64(time.Since(began).Seconds()) {
		t.Errorf("%d changes in another site have cost %d bytes", changes, crossed)
	}

	// A read that names the cluster's version gets the patch that has waited.
	s.SetEndpoints("till", "1@a1", "4@b1")
	for _, collection := range []string{s.Slices(), s.Path("endpoints")} {
		want := s.Get(s.Cluster, collection+"/till").Version()
		if got := s.Get(edge.API, fmt.Sprint(collection, "/till?resourceVersion=", want)).Version(); got != want {
			t.Errorf("the node has %s at %d, want %d", collection, got, want)
		}
	}
	s.Cut(edge)
	edge.Link.Retarget(second.Address)
	s.Mend(edge)
	s.SetEndpoints("till", "5@a1")
	informed.Await("till", "5")
	expectNoRepairs(s, edge)
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_restores_total")
}

// newGatedShops has a cloud behind a gateway, which has not been asked for endpoints yet.
func newGatedShops(t *testing.T, edgeFlags ...string) (shops.Shops, *gateway, *relay.Edge) {
	s := newSite(t)
	g := newGateway(s)
	edge := s.Edge(s.CloudAs(g.kubeconfig(s, s.Cluster.Token), "--namespaces="+s.Namespace), "a1", edgeFlags...)
	return openShops(s), g, edge
}

func answerAll(resource string, code int) meddler {
	return func(w http.ResponseWriter, r *http.Request) bool {
		if !strings.HasSuffix(r.URL.Path, "/"+resource) {
			return false
		}
		w.WriteHeader(code)
		return true
	}
}

func TestNoEndpointsAreShownWhileTheTopologyIsUnknown(t *testing.T) {
	for _, resource := range []string{"services", "nodes"} {
		t.Run(resource, func(t *testing.T) {
			s, g, edge := newGatedShops(t)
			g.meddle(answerAll(resource, http.StatusInternalServerError))
			if answer := edge.API.Get(t.Context(), s.Slices()); answer.Code != http.StatusServiceUnavailable {
				t.Fatalf("the node answers %s", answer)
			}
			g.stopMeddling()
			s.Inform(edge.API).Await("till", "1 2")
		})
	}
}

func TestSliceThatOvertakesItsServiceWaitsForIt(t *testing.T) {
	plain := newSite(t)
	g, held, asked := newGateway(plain), make(chan struct{}), atomic.Bool{}
	edge := plain.Edge(plain.CloudAs(g.kubeconfig(plain, plain.Cluster.Token), "--namespaces="+plain.Namespace), "a1")
	s := openShops(plain)
	w := s.Watch(edge.API, s.Slices()+"?watch=true")
	s.Until("the first state", func() bool { return len(w.Changes()) > 0 })

	var waiting atomic.Bool
	g.meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.URL.Path != s.Path("services"):
		case r.URL.Query().Has("watch"):
			waiting.Store(true)
			select {
			case <-held:
			case <-r.Context().Done():
			}
		case strings.Contains(r.URL.RawQuery, "late"):
			asked.Store(true)
		}
		return false
	})
	s.Until("the cloud's next watch of Services", waiting.Load)
	s.Service("late")
	s.SetEndpoints("late", "4@a2", "5@b1")
	isLate := func(e api.Event) bool { return e.Get("metadata.name").Str == "late" }
	s.Until("the cloud to meet the slice", func() bool { return asked.Load() || slices.ContainsFunc(w.Changes(), isLate) })
	close(held)
	s.Until("the slice", func() bool { return slices.ContainsFunc(w.Changes(), isLate) })
	for _, e := range w.Changes() {
		if got := shops.Addresses([]byte(e.Get("endpoints").Raw)); isLate(e) && got != "4" {
			t.Errorf("%s has %q", e, got)
		}
	}
}

func TestUnsyncedViewIsConfinedAndFollowsItsSiteAfterwards(t *testing.T) {
	s, g, edge := newGatedShops(t)
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		return r.URL.Query().Has("watch") && answerAll("endpointslices", http.StatusInternalServerError)(w, r)
	})
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2")
	s.AwaitView(edge, s.Slices(), "stale")
	s.Cut(edge)
	awaitAddresses(s, edge.API, s.Slices(), "1 2")
	s.Mend(edge)
	s.Move("b1", "a")
	g.stopMeddling()
	informed.Await("till", "1 2 3")
}

func TestWatchThatResumesAfterAChangeOfSitesGetsIt(t *testing.T) {
	plain := newSite(t)
	edge := plain.Edge(newCloud(plain), "a1")
	s := openShops(plain)
	before := s.Get(edge.API, s.Slices())
	s.Move("b1", "a")
	awaitAddresses(s, edge.API, s.Slices(), "1 2 3")
	// The node loses its log, so the events come from the apiserver.
	s.Crash(edge.Process)
	s.AwaitOnline(edge)
	w := s.Watch(edge.API, fmt.Sprint(s.Slices(), "?watch=true&resourceVersion=", before.Version()))
	s.Until("the change, under a new version", func() bool {
		return slices.ContainsFunc(w.Changes(), func(e api.Event) bool {
			return shops.Addresses([]byte(e.Get("endpoints").Raw)) == "1 2 3" && e.Get("metadata.resourceVersion").Uint() > before.Version()
		})
	})
}

func TestNodesAreReadOnlyForAnAnnotationAndOnlyAsMetadata(t *testing.T) {
	s, g, edge := newGatedShops(t)
	s.Annotate("till", "null")
	var reads, whole, writes atomic.Int32
	g.meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.Method == http.MethodPatch && strings.HasSuffix(r.URL.Path, "/till"):
			writes.Add(1)
		case r.URL.Path == "/api/v1/nodes":
			reads.Add(1)
			if !strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata") && !strings.Contains(r.URL.RawQuery, "metarelay-probe") {
				whole.Add(1)
			}
		}
		return false
	})
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2 3")
	if reads.Load() != 0 || writes.Load() != 0 {
		t.Errorf("without an annotation, the cloud has made %d calls for Nodes and %d writes", reads.Load(), writes.Load())
	}
	s.Annotate("till", `"`+shops.Label+`"`)
	informed.Await("till", "1 2")
	stamps := writes.Load()
	for i := range 5 {
		s.SetEndpoints("till", fmt.Sprint(i+4, "@a1"), "3@b1")
		informed.Await("till", fmt.Sprint(i+4))
	}
	if reads.Load() == 0 || whole.Load() != 0 || stamps == 0 || writes.Load() != stamps {
		t.Errorf("the cloud has made %d calls for Nodes, %d of them for whole ones, %d writes for the annotation and %d after", reads.Load(), whole.Load(), stamps, writes.Load()-stamps)
	}
}

func TestCloudThatLacksARightShowsNoMoreThanItKnowsToBeRight(t *testing.T) {
	t.Run("to patch", func(t *testing.T) {
		s, g, edge := newGatedShops(t)
		g.meddle(answerAll("till", http.StatusForbidden))
		informed := s.Inform(edge.API)
		informed.Await("till", "1 2")
		s.Move("a2", "b")
		awaitAddresses(s, edge.API, s.Slices(), "1")
		g.stopMeddling()
		informed.Await("till", "1")
	})
	t.Run("to read Nodes", func(t *testing.T) {
		s, g, edge := newGatedShops(t)
		g.meddle(answerAll("nodes", http.StatusForbidden))
		informed := s.Inform(edge.API)
		informed.Await("till", "1")
		g.stopMeddling()
		informed.Await("till", "1 2")
	})
}

func TestCloudThatMayNotReadServicesRelaysEndpointsAsBefore(t *testing.T) {
	s, g, edge := newGatedShops(t)
	g.meddle(answerAll("services", http.StatusForbidden))
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2 3")
	g.stopMeddling()
	informed.Await("till", "1 2")
}

func TestSitesWorkUnderTheNarrowestChart(t *testing.T) {
	t.Parallel()
	plain := site.New(t, nil, binaries)
	release := plain.InstallChart("relay.namespaces={"+plain.Namespace+"}", "relay.resources={endpoints,endpointslices.discovery.k8s.io}")
	edge := plain.Edge(plain.CloudAs(release.Kubeconfig, release.Args...), "a1")
	s := openShops(plain)
	informed := s.Inform(edge.API)
	informed.Await("till", "1 2")
	s.Move("b1", "a")
	informed.Await("till", "1 2 3")
	s.SetEndpoints("till", "1@a1", "4")
	s.Annotate("till", "null")
	informed.Await("till", "1 4")
}
