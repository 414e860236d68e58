package core

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func createPod(s *site.Site, name, node string) api.Answer {
	s.T.Helper()
	return s.Create(s.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"containers":[{"name":"c","image":"i"}]}}`, name, node)
}

// asleep is an error while a node follows a scope. One that it has no view of, it does not follow.
func asleep(s *site.Site, edge *relay.Edge, uri string) error {
	view := s.View(edge, uri)
	return site.Expect(!view.Exists() || view.Get("state").Str == "dormant", "it is %s", view)
}

func TestWideViewSleepsThoughANarrowWatchRenews(t *testing.T) {
	t.Parallel()
	const allPods = "/api/v1/pods"
	for name, accept := range map[string]string{"table": api.AsTable, "list": "application/json"} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			edge := s.Edge(s.Cloud(), "edge", "--view-idle-time=2s")
			ownPods := allPods + "?fieldSelector=spec.nodeName%3D" + edge.Name
			w := follow(s, edge.API, ownPods)
			createPod(s, "own", edge.Name)
			s.ExpectEvents(w, "ADDED own")
			s.Get(edge.API.With("Accept", accept), allPods+"?limit=500")
			createPod(s, "own-too", edge.Name)
			last := s.ExpectEvents(w, "ADDED own", "ADDED own-too")[1]
			// Now the wide view is the fresher one.
			createPod(s, "foreign", "elsewhere")
			s.AwaitCode(edge.API, s.Path("pods/foreign"), http.StatusOK)
			w.Stop()

			w = s.Watch(edge.API, api.Query(ownPods, "resourceVersion=%d", last.Version))
			s.Eventually("the wide view to sleep", func() error { return asleep(s, edge, allPods) })
			s.AwaitView(edge, ownPods, "live")
			crossed := crossing(edge, func() {
				createPod(s, "noisy", "elsewhere")
				s.Patch(s.Path("pods/noisy"), `{"metadata":{"annotations":{"noise":%q}}}`, site.Noise("noisy", 40_000))
				s.Delete(s.Path("pods/noisy"))
				s.Patch(s.Path("pods/own"), `{"metadata":{"labels":{"changed":"yes"}}}`)
				s.ExpectEvents(w, "MODIFIED own")
			})
			if crossed > 15_000 {
				t.Errorf("%d bytes crossed the link for another node's pod", crossed)
			}
		})
	}
}

func TestWideViewSleepsThoughNarrowReadsGoOn(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=1s")
	s.ConfigMap("a", `"in":"yes"`)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	w := follow(s, edge.API, s.Path("configmaps?labelSelector=in"))
	s.Eventually("the wide view to sleep", func() error {
		s.Get(edge.API, s.Path("configmaps/a"))
		s.ExpectNames(edge.API, s.Path("configmaps?labelSelector=in"), "a")
		return asleep(s, edge, s.Path("configmaps"))
	})
	s.SetValue("a", "second")
	s.ExpectEvents(w, "MODIFIED a")
}

func TestWideViewSleepsThoughWritesGoOn(t *testing.T) {
	const allLeases = "/apis/coordination.k8s.io/v1/leases"
	s := newSite(t)
	edge := s.Edge(s.Cloud(), "edge", "--view-idle-time=1s")
	leases := "/apis/coordination.k8s.io/v1/namespaces/" + s.Namespace + "/leases"
	s.Create(leases, `{"metadata":{"name":"own"}}`)
	s.Get(edge.API, allLeases)
	var renewals int
	renew := func() error {
		renewals++
		s.Do(edge.API, http.MethodPatch, leases+"/own", fmt.Sprintf(`{"spec":{"leaseTransitions":%d}}`, renewals))
		return asleep(s, edge, allLeases)
	}
	s.Eventually("the wide view to sleep", renew)
	s.Eventually("it to sleep after another write", renew)
	if got := s.Get(edge.API, leases+"/own").Get("spec.leaseTransitions").Int(); got != int64(renewals) {
		t.Errorf("the Lease is from write %d of %d", got, renewals)
	}
}

func TestUnreadViewSleepsEarlyWhenFollowingItCostsMuch(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=1h")
	unread, watched := s.Bulk("configmaps", "unread", 1, 20_000), s.Bulk("configmaps", "watched", 1, 100)
	s.Get(edge.API, unread.URI)
	w := follow(s, edge.API, watched.URI)
	for round := range 10 {
		s.SetValue(unread.Name(0), site.Noise(fmt.Sprint(round), unread.Size))
	}
	s.AwaitView(edge, unread.URI, "dormant")
	s.SetValue(watched.Name(0), "second")
	s.ExpectEvents(w, "MODIFIED "+watched.Name(0))
	s.AwaitSame(edge.API, unread.URI)
}

// awaitOnlyView waits until all views but one have gone, and checks that the one is still of use.
func awaitOnlyView(s *site.Site, edge *relay.Edge, uri string) {
	s.T.Helper()
	s.Eventually("the empty views to go", func() error {
		views := s.Views(edge)
		return site.Expect(len(views) == 1, "there are %d views", len(views))
	})
	// A view leaves the status a moment before it leaves the disk. This change is committed after that.
	s.Secret("later")
	s.AwaitSame(edge.API, uri)
	crashOffline(s, edge)
	if views := s.Views(edge); len(views) != 1 {
		s.T.Errorf("after a restart there are %d views", len(views))
	}
	expectSame(s, edge.API, uri)
}

func TestViewsOfNamesThatDoNotExistGoAway(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=100ms", "--resync-period=1s")
	s.Secret("kept")
	s.Get(edge.API, s.Path("secrets"))
	for i := range 100 {
		s.ExpectStatus(edge.API.Get(t.Context(), s.Path(fmt.Sprint("configmaps/absent-", i))), http.StatusNotFound)
		s.ExpectNames(edge.API, s.Path(fmt.Sprint("pods?labelSelector=absent-", i%10)), "")
	}
	awaitOnlyView(s, edge, s.Path("secrets"))
}

func TestViewsOfFinishedPodsGoAway(t *testing.T) {
	s, edge := newRelay(t, "--view-idle-time=100ms", "--resync-period=1s")
	s.Secret("kept")
	s.Get(edge.API, s.Path("secrets"))
	for i := range 30 {
		name := fmt.Sprint("job-", i)
		createPod(s, name, edge.Name)
		w := s.Watch(edge.API, s.Path("pods?fieldSelector=metadata.name%3D"+name))
		s.Until("the pod", func() bool { return len(w.Changes()) > 0 })
		s.Delete(s.Path("pods/" + name))
		w.Stop()
	}
	awaitOnlyView(s, edge, s.Path("secrets"))
}

func TestRefreshBudgetBoundsWhatDormantViewsCost(t *testing.T) {
	const budget = 150_000
	s := newSite(t)
	cloud, maps := newCloud(s), s.Bulk("configmaps", "changing", 1, 60_000)
	// The second node shows that each change has been there for long enough to be fetched.
	frugal := s.Edge(cloud, "frugal", "--view-idle-time=10ms", "--resync-period=100ms", fmt.Sprint("--refresh-budget=", budget))
	lavish := s.Edge(cloud, "lavish", "--view-idle-time=10ms", "--resync-period=100ms", "--refresh-budget=1Gi")
	for _, edge := range []*relay.Edge{frugal, lavish} {
		s.Get(edge.API, maps.URI)
		s.AwaitView(edge, maps.URI, "dormant")
	}
	crossed := crossing(frugal, func() {
		for i := 1; i <= 12; i++ {
			s.Create(maps.Collection, "%s", maps.Object(i))
			s.Until("a refresh", func() bool { return s.View(lavish, maps.URI).Get("objects").Int() == int64(i+1) })
			// The budget does for the first change, but not for two that have piled up.
			s.Until("the budget to be used", func() bool { return s.View(frugal, maps.URI).Get("objects").Int() >= 2 })
		}
	})
	if crossed > 2*budget {
		t.Errorf("%d bytes crossed the link, with a budget of %d", crossed, budget)
	}
	if view := s.View(frugal, maps.URI); view.Get("objects").Int() < 2 {
		t.Errorf("the view has lost what the budget paid for: %s", view)
	}
	s.AwaitSame(frugal.API, maps.URI)
}
