package e2e

import (
	"database/sql"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
)

func TestDormantViewIsCaughtUpBeforeItsNextRead(t *testing.T) {
	s, cloud, edge := newRelay(t, "--view-idle-time=50ms")
	s.ConfigMap("a")
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	s.AwaitMetric(cloud.Admin, 0, "metarelay_cloud_listeners")
	s.ConfigMap("b")
	// A read may trail the cluster, but not the cloud. What another node has got, the cloud has seen.
	s.AwaitSame(s.Edge(cloud, "witness").API, s.Path("configmaps"))
	if list := s.Get(edge.API, s.Path("configmaps")); site.Names(list) != "a b" && list.Header.Get("Warning") == "" {
		t.Errorf("got %q with no warning", site.Names(list))
	}
	s.AwaitSame(edge.API, s.Path("configmaps"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	s.Cut(edge)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a b")
}

func TestResyncRefreshesDormantViewsAndNamesWithoutAnInformer(t *testing.T) {
	s := newSite(t)
	cloud, crd := s.Cloud("--informer-idle-time=0"), s.CRD("mice")
	edge := s.Edge(cloud, "edge", "--view-idle-time=50ms", "--resync-period=300ms")
	s.ConfigMap("a")
	s.Create(crd.Path, "%s", crd.Object("one", `"color":"grey"`))
	s.Get(edge.API, s.Path("configmaps"))
	s.Get(edge.API, crd.Path+"/one")
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_views", "dormant")
	awaitApiserverWatches(s, crd, 0)
	watches := func() float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `group="`+crd.Group+`"`, `verb="WATCH"`)
	}
	before := watches()

	s.ConfigMap("b")
	s.Patch(crd.Path+"/one", `{"spec":{"color":"white"}}`)
	checks := s.Metric(edge.Admin, "metarelay_edge_resyncs_total")
	s.Until("several checks", func() bool { return s.Metric(edge.Admin, "metarelay_edge_resyncs_total") > checks+6 })
	s.Cut(edge)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a b")
	if color := s.Get(edge.API, crd.Path+"/one").Get("spec.color").Str; color != "white" || watches() != before {
		t.Errorf("the name is %s, after %v more watches", color, watches()-before)
	}
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_divergences_total")
}

func TestDiskBudgetEvictsTheViewsReadLongestAgo(t *testing.T) {
	s, _, edge := newRelay(t, "--view-idle-time=10ms", "--disk-budget=250k")
	selected := func(group int) string { return s.Path(fmt.Sprintf("configmaps?labelSelector=group%%3D%d", group)) }
	for group := range 3 {
		s.Create(s.Path("configmaps"), `{"metadata":{"name":"c%d","labels":{"group":"%[1]d"}},"data":{"value":%q}}`, group, strings.Repeat("x", 100_000))
	}
	for _, group := range []int{0, 1, 2} {
		s.ExpectNames(edge.API, selected(group), fmt.Sprint("c", group))
		s.AwaitMetric(edge.Admin, 0, "metarelay_edge_views", "live")
	}
	s.ExpectNames(edge.API, s.Path("configmaps"), "c0 c1 c2")
	s.AwaitLog(edge, "--disk-budget")
	s.Cut(edge)
	s.Crash(edge.Process)
	s.ExpectStatus(edge.API.Get(t.Context(), selected(0)), http.StatusServiceUnavailable)
	s.ExpectNames(edge.API, selected(1), "c1")
	s.ExpectNames(edge.API, selected(2), "c2")
}

func TestEvictionNeverUncoversAnOlderView(t *testing.T) {
	s, _, edge := newRelay(t, "--view-idle-time=10ms", "--disk-budget=150k")
	big := strings.Repeat("x", 100_000)
	s.ConfigMap("small")
	s.Get(edge.API, s.Path("configmaps/small"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	s.SetValue("small", "second")
	s.Create(s.Path("configmaps"), `{"metadata":{"name":"big"},"data":{"value":%q}}`, big)
	s.AwaitSame(edge.API, s.Path("configmaps"))
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_views", "dormant")
	s.Create(s.Path("secrets"), `{"metadata":{"name":"big"},"data":{"value":%q}}`, big)
	s.AwaitSame(edge.API, s.Path("secrets"))
	s.Cut(edge)
	s.ExpectStatus(edge.API.Get(t.Context(), s.Path("configmaps/small")), http.StatusServiceUnavailable)
}

func TestGetFromASelectedViewNeverGoesBack(t *testing.T) {
	s, _, edge := newRelay(t, "--view-idle-time=10ms")
	s.ConfigMap("a")
	s.Get(edge.API, s.Path("configmaps/a"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	w := s.Watch(edge.API, s.Path("configmaps?labelSelector=in"))
	s.Patch(s.Path("configmaps/a"), `{"metadata":{"labels":{"in":"yes"}}}`)
	s.ExpectEvents(w, "ADDED a")
	seen := s.Get(edge.API, s.Path("configmaps/a")).Version()
	s.Patch(s.Path("configmaps/a"), `{"metadata":{"labels":{"in":null}}}`)
	s.ExpectEvents(w, "ADDED a", "DELETED a")
	s.Cut(edge)
	s.Crash(edge.Process)
	if got := s.Get(edge.API, s.Path("configmaps/a")).Version(); got < seen {
		t.Errorf("the get went back from %d to %d", seen, got)
	}
}

func TestConfiguredViewsAreHeldWithoutAReader(t *testing.T) {
	s := newSite(t)
	s.Allow("system:node:"+s.NodeName("edge"), false, site.Rule("", "configmaps", "list,watch"))
	edge := s.Edge(s.Cloud(), "edge", "--view-idle-time=10ms", "--view="+s.Path("configmaps?labelSelector=tier+in+(web,db)"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "live")
	commits := s.Metric(edge.Admin, "metarelay_edge_view_bytes")
	s.ConfigMap("a", `"tier":"web"`)
	s.Until("the change", func() bool { return s.Metric(edge.Admin, "metarelay_edge_view_bytes") > commits })
	s.Cut(edge)
	s.ExpectNames(edge.Plain, s.Path("configmaps?labelSelector=tier%3Dweb"), "a")
}

func TestViewWhoseRightsHaveLapsedLeavesTheDisk(t *testing.T) {
	s, _, edge := newRelay(t, "--view-idle-time=10ms", "--resync-period=500ms")
	s.Get(edge.API, s.Path("secrets"))
	s.AwaitMetric(edge.Admin, 1, "metarelay_edge_views", "dormant")
	// Without its grants the node is as it would be after they have expired.
	s.Must(edge.Stop())
	db, err := sql.Open("sqlite", filepath.Join(edge.DataDir, "metarelay.db"))
	s.Must(err)
	_, err = db.ExecContext(t.Context(), "DELETE FROM entries WHERE kind = 'right'")
	s.Must(errors.Join(err, db.Close()))
	s.Start(edge.Process)
	s.Until("the view to go", func() bool { return strings.Contains(edge.Output(), "nobody on this node may read") })
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_views")
}
