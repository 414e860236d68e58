package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

func workloads(s *site.Site) []*workload.Workload {
	crd := s.CRD("mice")
	return []*workload.Workload{
		{Client: s.Cluster, Collection: s.Path("configmaps"), Objects: 8, Random: newRandom(1)},
		{Client: s.Cluster, Collection: crd.Path, APIVersion: crd.Group + "/v1", Kind: "IoTMouse", Objects: 8, Random: newRandom(2)},
	}
}

// twin is one watch made directly and through an edge.
type twin struct {
	uri           string
	direct, local *api.Watch
}

func watchBoth(s *site.Site, edge api.Client, uri string) twin {
	return twin{uri, s.Watch(s.Cluster, uri), s.Watch(edge, uri)}
}

// closeOut makes one last change that every selector of the workload sees, and returns its version.
func closeOut(s *site.Site, w *workload.Workload) (last uint64) {
	for _, name := range []string{"object-1", "object-0"} {
		s.Cluster.Do(s.T.Context(), http.MethodDelete, w.Collection+"/"+name, "")
	}
	s.Create(w.Collection, `{"apiVersion":%q,"kind":%q,"metadata":{"name":"object-1","labels":{"tier":"web"}}}`, w.APIVersion, w.Kind)
	return s.Patch(w.Collection+"/object-1", `{"metadata":{"labels":{"canary":"yes"}}}`).Version()
}

// expectEqual compares the streams up to a version that both must end with.
func (w twin) expectEqual(s *site.Site, last uint64) int {
	s.T.Helper()
	for _, watch := range []*api.Watch{w.direct, w.local} {
		s.Eventually("the last event of "+w.uri, func() error {
			events := watch.Changes()
			return site.Expect(len(events) > 0 && events[len(events)-1].Version == last, "got %v", events)
		})
	}
	want, got := w.direct.Changes(), w.local.Changes()
	if !slices.Equal(got, want) {
		s.T.Fatalf("%s: the edge sent\n%v\nand the apiserver\n%v", w.uri, got, want)
	}
	return len(got)
}

func TestEventsListsAndGetsEqualTheApiservers(t *testing.T) {
	s, cloud, wide := newRelay(t)
	// One node answers every selector from one wide view, and the other has a view for each.
	narrow := s.Edge(cloud, "narrow")
	for _, w := range workloads(s) {
		var twins []twin
		for _, query := range workload.Selectors {
			twins = append(twins, watchBoth(s, wide.API, w.Collection+"?"+query))
			s.AwaitView(wide, w.Collection, "live")
		}
		for _, query := range slices.Backward(workload.Selectors) {
			twins = append(twins, watchBoth(s, narrow.API, w.Collection+"?"+query))
		}
		for range 300 {
			s.Must(w.Step(t.Context()).Err())
		}
		last := closeOut(s, w)
		for _, both := range twins {
			if events := both.expectEqual(s, last); events < 10 {
				t.Errorf("%s had only %d events", both.uri, events)
			}
			s.AwaitSame(wide.API, both.uri)
			s.AwaitSame(narrow.API, both.uri)
		}
		for i := range w.Objects {
			uri := fmt.Sprintf("%s/object-%d", w.Collection, i)
			if want, got := s.Cluster.Get(t.Context(), uri), narrow.API.Get(t.Context(), uri); got.Code != want.Code || !bytes.Equal(got.Body, want.Body) {
				t.Errorf("%s: got %s, want %s", uri, got, want)
			}
		}
	}
	s.AwaitMetric(wide.Admin, 2, "metarelay_edge_views")
	s.AwaitMetric(wide.Admin, 0, "metarelay_edge_answers_total", "apiserver")
	s.AwaitMetric(narrow.Admin, 0, "metarelay_edge_divergences_total")
}

func TestWatchersFromAnyVersionMissNothing(t *testing.T) {
	s, cloud, warm := newRelay(t)
	// This node's views are always being closed and opened, so its history seldom reaches back.
	cold := s.Edge(cloud, "cold", "--view-idle-time=1ms")
	random := newRandom(3)
	for _, w := range workloads(s) {
		all := s.Watch(warm.API, w.Collection)
		var twins []twin
		var written []uint64
		for step := range 240 {
			change := w.Step(t.Context())
			s.Must(change.Err())
			if change.Method != http.MethodDelete {
				written = append(written, change.Version())
			}
			if step%8 != 7 {
				continue
			}
			edge, uri := warm.API, w.Collection+"?"+workload.Selectors[random.IntN(len(workload.Selectors))]
			if random.IntN(2) == 0 {
				edge = cold.API
			}
			s.Until("a first event", func() bool { return len(all.Changes()) > 0 })
			seen := all.Changes()
			from := []uint64{
				s.Get(edge, uri).Version(), s.Get(s.Cluster, uri).Version(), seen[random.IntN(len(seen))].Version, written[len(written)-1],
			}[step/8%4]
			twins = append(twins, watchBoth(s, edge, api.Query(uri, "resourceVersion=%d", from)))
		}
		last := closeOut(s, w)
		for _, both := range twins {
			both.expectEqual(s, last)
		}
	}
}

func TestWatchFromBeforeTheViewMovesToTheView(t *testing.T) {
	s, _, edge := newRelay(t)
	from := s.ConfigMap("old").Version()
	s.ConfigMap("brief")
	s.Delete(s.Path("configmaps/brief"))
	var w *api.Watch
	// On a loaded machine the first may be forwarded whole, before the cloud has described the resource.
	s.Until("a watch that the node answers", func() bool {
		forwarded := s.Forwarded(edge)
		w = s.Watch(edge.API, api.Query(s.Path("configmaps"), "resourceVersion=%d", from))
		return s.Forwarded(edge) == forwarded
	})
	s.ExpectEvents(w, "ADDED brief", "DELETED brief")
	s.AwaitView(edge, s.Path("configmaps"), "live")
	s.SetValue("old", "second")
	s.ExpectEvents(w, "ADDED brief", "DELETED brief", "MODIFIED old")
	// Only a watch that the view serves outlives the link.
	s.Cut(edge)
	s.SetValue("old", "third")
	s.Mend(edge)
	s.ExpectEvents(w, "ADDED brief", "DELETED brief", "MODIFIED old", "MODIFIED old")
}

func TestClusterScopedKindsAndNodeSelectors(t *testing.T) {
	s, _, edge := newRelay(t)
	const roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
	mine := roles + "?labelSelector=test%3D" + s.Namespace
	w := s.Watch(edge.API, mine)
	created := s.Create(roles, `{"metadata":{"name":%q,"labels":{"test":%[1]q}}}`, s.Namespace)
	s.ExpectEvents(w, "ADDED "+s.Namespace)
	s.ExpectNames(edge.API, mine, s.Namespace)
	if got := s.Get(edge.API, roles+"/"+s.Namespace); !bytes.Equal(got.Body, created.Body) {
		t.Errorf("got %s, want %s", got, created)
	}

	onNode := watchBoth(s, edge.API, "/api/v1/pods?fieldSelector=spec.nodeName%3D"+edge.Name)
	for _, name := range []string{"here", "elsewhere"} {
		s.Create(s.Path("pods"), `{"metadata":{"name":%q},"spec":{"containers":[{"name":"c","image":"i"}]}}`, name)
	}
	s.Create(s.Path("pods/elsewhere/binding"), `{"metadata":{"name":"elsewhere"},"target":{"name":"other"}}`)
	s.Create(s.Path("pods/here/binding"), `{"metadata":{"name":"here"},"target":{"name":%q}}`, edge.Name)
	onNode.expectEqual(s, s.Patch(s.Path("pods/here"), `{"metadata":{"labels":{"a":"b"}}}`).Version())
	s.ExpectEvents(onNode.local, "ADDED here", "MODIFIED here")
}

func TestFirstWatchGetsAllOfALargeResource(t *testing.T) {
	s, _, edge := newRelay(t)
	s.CreateMany(s.Path("configmaps"), 500, func(i int) string { return fmt.Sprintf(`{"metadata":{"name":"c%03d"}}`, i) })
	want := make([]string, 500)
	for i := range want {
		want[i] = fmt.Sprintf("ADDED c%03d", i)
	}
	s.ExpectEvents(s.Watch(edge.API, s.Path("configmaps")), want...)
}

func TestWatchEndsAtItsTimeoutAfterABookmark(t *testing.T) {
	s, _, edge := newRelay(t)
	from := s.Get(edge.API, s.Path("configmaps")).Version()
	uri := api.Query(s.Path("configmaps"), "resourceVersion=%d&timeoutSeconds=4", from)
	with, without := s.Watch(edge.API, uri+"&allowWatchBookmarks=true"), s.Watch(edge.API, uri)
	s.Until("the watches to end", func() bool { return with.Ended() && without.Ended() })
	if got := with.All(); len(got) != 1 || got[0].Type != "BOOKMARK" || got[0].Version < from || got[0].Get("kind").Str != "ConfigMap" {
		t.Errorf("got %q, want one bookmark of a ConfigMap", got)
	}
	if got := without.All(); len(got) != 0 {
		t.Errorf("got %v without asking for bookmarks", got)
	}
}
