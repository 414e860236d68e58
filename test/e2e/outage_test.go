package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"syscall"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

var ageWarning = regexp.MustCompile(`^299 - "metarelay is offline: .*\(\w+s old\)"$`)

func TestOfflineServesWhatViewsContainAndNothingElse(t *testing.T) {
	s, _, edge := newRelay(t)
	ctx, crd := t.Context(), s.CRD("mice")
	s.ConfigMap("a", `"tier":"web"`)
	s.ConfigMap("b", `"tier":"db"`)
	s.Create(s.Path("secrets"), `{"metadata":{"name":"in","labels":{"tier":"web"}}}`)
	s.Create(s.Path("secrets"), `{"metadata":{"name":"out"}}`)
	for _, uri := range []string{"/api/v1/configmaps", s.Path("secrets?labelSelector=tier"), crd.Path, "/apis/" + crd.Group + "/v1"} {
		if warning := s.Get(edge.API, uri).Header.Get("Warning"); warning != "" {
			t.Errorf("%s has the warning %q online", uri, warning)
		}
	}
	check := func() {
		t.Helper()
		for uri, want := range map[string]string{
			"configmaps": "a b", "configmaps?labelSelector=tier%3Ddb": "b", "configmaps?fieldSelector=metadata.name%3Da": "a",
			"configmaps?labelSelector=nothing": "", "secrets?labelSelector=tier%3Dweb": "in",
		} {
			if warning := s.ExpectNames(edge.API, s.Path(uri), want).Header.Get("Warning"); !ageWarning.MatchString(warning) {
				t.Errorf("%s has the warning %q", uri, warning)
			}
		}
		s.Get(edge.API, s.Path("configmaps/a"))
		s.Get(edge.API, s.Path("secrets/in"))
		s.ExpectStatus(edge.API.Get(ctx, s.Path("configmaps/absent")), http.StatusNotFound, `configmaps "absent" not found`)
		s.ExpectEvents(s.Watch(edge.API, s.Path("configmaps")), "ADDED a", "ADDED b")
		if empty := s.Get(edge.API, crd.Path); empty.Get("kind").Str != "IoTMouseNest" || empty.Get("items").Raw != "[]" {
			t.Errorf("the empty list is %s", empty)
		}
		for _, unknown := range []string{s.Path("secrets"), s.Path("secrets/out"), s.Path("secrets?watch=true"), s.Path("pods"), crd.All} {
			s.ExpectStatus(edge.API.Get(ctx, unknown), http.StatusServiceUnavailable, "no link to the cloud")
		}
		for _, document := range []string{"/api/v1", "/apis/apps/v1", "/version", "/apis/" + crd.Group + "/v1"} {
			if got, want := s.Get(edge.API, document), s.Get(s.Cluster, document); string(got.Body) != string(want.Body) {
				t.Errorf("%s: got %s, want %s", document, got, want)
			}
		}
	}
	s.Cut(edge)
	check()
	s.Crash(edge.Process)
	check()
}

func TestUnresponsiveCloudGives503AndIsNoticed(t *testing.T) {
	s, cloud, edge := newRelay(t)
	s.ConfigMap("a")
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ExpectEvents(w, "ADDED a")
	s.AwaitView(edge, s.Path("configmaps"), "live")
	edge.Link.Set(faultlink.Conditions{Silent: true})
	// A live view does not touch the link, so the node does not know yet.
	if list := s.ExpectNames(edge.API, s.Path("configmaps"), "a"); list.Header.Get("Warning") != "" {
		t.Errorf("the read waited for the link: %s", list.Header.Get("Warning"))
	}
	s.ExpectStatus(edge.API.Get(t.Context(), s.Path("pods")), http.StatusServiceUnavailable)
	if edge.Link.Connections() > 2 {
		t.Error("the request waited until the heartbeats had failed")
	}
	s.ConfigMap("b")
	// The connection stays dead and open. Only heartbeats can tell, on either side.
	edge.Link.Mend()
	s.ExpectEvents(w, "ADDED a", "ADDED b")
	s.AwaitMetric(cloud.Admin, 1, "metarelay_cloud_listeners")

	cloud.Signal(syscall.SIGSTOP)
	empty := s.NewEdge(cloud, "empty")
	s.Must(empty.Launch())
	s.Eventually("the node", func() error { return empty.Admin.Get(t.Context(), "/healthz").Err() })
	s.ExpectStatus(empty.API.Get(t.Context(), s.Path("configmaps")), http.StatusServiceUnavailable)
}

func TestHungApiserverBringsOnTheOfflineRulesUntilItAnswers(t *testing.T) {
	s := newCluster(t)
	edge := s.Edge(s.Cloud(), "edge")
	s.Secret("one")
	account := s.Account("lister")
	s.Allow(account.User, false, site.Rule("", "secrets", "list"))
	lister, stranger := edge.API.As(account.Token), edge.API.As(s.PodToken(s.Account("stranger").Name, "stranger", edge.Name))
	all, one := s.Path("secrets"), s.Path("secrets/one")
	s.Get(edge.API, all)
	s.AwaitCode(lister, all, http.StatusOK)

	s.Plane.APIServer.Signal(syscall.SIGSTOP)
	s.Get(lister, all)
	s.Get(lister, one)
	s.ExpectStatus(stranger.Get(t.Context(), one), http.StatusForbidden)

	s.Plane.APIServer.Signal(syscall.SIGCONT)
	s.AwaitCode(lister, one, http.StatusForbidden)
}

func TestOnlyDifferencesCrossAfterAnOutageAndACloudRestart(t *testing.T) {
	s, cloud, edge := newRelay(t)
	maps, random := s.Path("configmaps"), newRandom(8)
	const objects, size = 400, 2000
	s.CreateMany(maps, objects, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":"c%d"},"data":{"value":%q}}`, i, workload.Noise(random, size))
	})
	before := s.Get(edge.API, maps).Version()
	w := s.Watch(edge.API, api.Query(maps, "allowWatchBookmarks=true&resourceVersion=%d", before))

	s.Cut(edge)
	s.SetValue("c7", "lost")
	inside := s.SetValue("c9", "edited").Version()
	s.SetValue("c7", "edited")
	s.Delete(maps + "/c3")
	s.Delete(maps + "/c5")
	s.ConfigMap("c5")
	waiting := s.Watch(edge.API, api.Query(maps, "resourceVersion=%d", inside))
	s.Crash(cloud.Process)
	sent := edge.Link.Bytes()
	s.Mend(edge)

	batch := []string{"DELETED c3", "DELETED c5", "MODIFIED c9", "MODIFIED c7", "ADDED c5"}
	events := s.ExpectEvents(w, batch...)
	if events[0].Version != before || events[1].Version != before {
		t.Errorf("the deletions are %v, want them at %d", events[:2], before)
	}
	s.Until("the closing bookmark", func() bool { return len(w.All()) > len(batch) })
	s.AwaitSame(edge.API, maps)
	if sent = edge.Link.Bytes() - sent; sent > objects*size/20 {
		t.Errorf("%d bytes crossed the link for five changes", sent)
	}
	s.ExpectEvents(s.Watch(edge.API, api.Query(maps, "allowWatchBookmarks=true&resourceVersion=%d", before)), batch...)
	s.ExpectExpired(waiting)
	s.ExpectExpired(s.Watch(edge.API, api.Query(maps, "resourceVersion=%d", inside)))
	resumed := s.Watch(edge.API, api.Query(maps, "resourceVersion=%d", w.All()[len(batch)].Version))
	s.ConfigMap("next")
	s.ExpectEvents(resumed, "ADDED next")
}

func TestShortDropIsReplayedEventByEvent(t *testing.T) {
	s, _, edge := newRelay(t)
	both := watchBoth(s, edge.API, s.Path("configmaps"))
	s.Cut(edge)
	s.ConfigMap("brief")
	s.SetValue("brief", "second")
	s.Delete(s.Path("configmaps/brief"))
	last := s.ConfigMap("last").Version()
	s.Mend(edge)
	both.expectEqual(s, last)
}

func TestRelistInTheCloudLosesNoDeletion(t *testing.T) {
	// Without the watch cache, a compaction is sure to make the cloud's next watch fail with 410.
	s := newCluster(t, "--watch-cache=false", "--min-request-timeout=1")
	apiserver, upstream := s.ClusterBehindLink()
	cloud := s.CloudAs(s.Kubeconfig("cloud", apiserver))
	edge := s.Edge(cloud, "edge")
	s.ConfigMap("kept")
	s.ConfigMap("gone")
	w := s.Watch(edge.API, s.Path("configmaps?allowWatchBookmarks=true"))
	s.ExpectEvents(w, "ADDED gone", "ADDED kept")

	upstream.Cut()
	s.Delete(s.Path("configmaps/gone"))
	s.SetValue("kept", "second")
	s.Must(s.Plane.Compact(t.Context()))
	s.Until("the edge to know that it is stale", func() bool { return s.Get(edge.API, s.Path("configmaps")).Header.Get("Warning") != "" })
	upstream.Mend()
	s.ExpectEvents(w, "ADDED gone", "ADDED kept", "DELETED gone", "MODIFIED kept")
}

func TestCRDDeletedDuringAnOutageTakesItsObjectsAlong(t *testing.T) {
	s, _, edge := newRelay(t)
	crd := s.CRD("mice")
	s.Create(crd.Path, "%s", crd.Object("one", ""))
	w := s.Watch(edge.API, crd.Path)
	s.Cut(edge)
	s.Delete(crd.Definition)
	s.Until("the CRD to go", func() bool { return s.Cluster.Get(t.Context(), crd.Definition).Code == http.StatusNotFound })
	s.Mend(edge)
	s.Until("the watch to end", w.Ended)
	s.ExpectEvents(w, "ADDED one", "DELETED one")
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_views")
}

func TestRestoredClusterIsFollowed(t *testing.T) {
	s := newCluster(t)
	cloud, maps := s.Cloud(), s.Path("configmaps")
	connected, absent := s.Edge(cloud, "connected"), s.Edge(cloud, "absent")
	s.ConfigMap("old")
	s.ConfigMap("other")
	s.Must(s.Plane.Backup(t.Context()))
	s.ConfigMap("lost")
	var last uint64
	for i := range 30 {
		last = s.SetValue("old", fmt.Sprint("lost ", i)).Version()
	}
	s.AwaitSame(connected.API, maps)
	s.AwaitSame(absent.API, maps)
	rewound, overtaken := s.Watch(connected.API, maps), s.Watch(absent.API, maps)
	s.Cut(absent)

	s.Must(s.Plane.Restore(t.Context()))
	s.ExpectExpired(rewound)
	if list := s.AwaitSame(connected.API, maps); list.Version() >= last {
		t.Fatalf("the cluster is at %d, so it was not rewound below %d", list.Version(), last)
	}
	s.ExpectExpired(s.Watch(connected.API, api.Query(maps, "resourceVersion=%d", last)))

	// The other node returns when the new history has passed its version.
	for i := 0; s.SetValue("other", fmt.Sprint(i)).Version() < last+20; i++ { //nolint:revive // the condition is the body
	}
	s.Mend(absent)
	s.ExpectExpired(overtaken)
	s.AwaitSame(absent.API, maps)
}

func TestNewConnectionWinsOverOneThatTheCloudStillBelievesIn(t *testing.T) {
	s, cloud, edge := newRelay(t)
	w := s.Watch(edge.API, s.Path("configmaps"))
	edge.Link.Abandon()
	s.ConfigMap("a")
	s.ExpectEvents(w, "ADDED a")
	s.AwaitMetric(cloud.Admin, 1, "metarelay_cloud_listeners")
	connections := edge.Link.Connections()
	s.ConfigMap("b")
	s.ExpectEvents(w, "ADDED a", "ADDED b")
	if s.Metric(cloud.Admin, "metarelay_cloud_nodes") != 1 || edge.Link.Connections() != connections {
		t.Error("the old connection's end took the new one along")
	}
}
