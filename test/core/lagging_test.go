package core

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// newLaggingCloud has a node whose cloud follows the ConfigMaps, and hears nothing of them until a moment after endLag.
func newLaggingCloud(s *site.Site) (edge *relay.Edge, endLag func()) {
	g := newGateway(s)
	cloud := s.CloudAs(g.kubeconfig(s, s.Cluster.Token), "--namespaces="+s.Namespace)
	follow(s, s.Edge(cloud, "other").API, s.Path("configmaps?fieldSelector=metadata.name%3Dabsent"))
	edge = s.Edge(cloud, "edge")
	g.delayWatches(time.Hour)
	return edge, func() { time.AfterFunc(3*time.Second, func() { g.delayWatches(0) }) }
}

func expectSecondValue(s *site.Site, edge *relay.Edge, uri string) {
	s.T.Helper()
	if body := string(s.Get(edge.API, uri).Body); !strings.Contains(body, `"value":"second"`) {
		s.T.Errorf("%s lacks the change: %.300s", uri, body)
	}
}

func TestNewViewHasAWriteFromBeforeACrashThoughTheCloudLags(t *testing.T) {
	s := newSite(t)
	s.ConfigMap("written")
	edge, endLag := newLaggingCloud(s)
	s.Do(edge.API, http.MethodPatch, s.Path("configmaps/written"), `{"data":{"value":"second"}}`)
	s.Crash(edge.Process)
	s.Mend(edge)
	endLag()
	expectSecondValue(s, edge, s.Path("configmaps/written"))
}

func TestNewViewHasWhatWasForwardedThoughTheCloudLags(t *testing.T) {
	s := newSite(t)
	s.ConfigMap("a-first")
	s.Bulk("configmaps", "large", 10, 100_000)
	edge, endLag := newLaggingCloud(s)
	s.SetValue("a-first", "second")
	expectSecondValue(s, edge, s.Path("configmaps?limit=1"))
	endLag()
	expectSecondValue(s, edge, s.Path("configmaps/a-first"))
}

func TestFirstReadWithoutAVersionIsCurrentThoughTheCloudLags(t *testing.T) {
	for name, path := range map[string]string{"get": "configmaps/changed", "list": "configmaps", "page": "configmaps?limit=500"} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			s.ConfigMap("changed")
			edge, endLag := newLaggingCloud(s)
			s.SetValue("changed", "second")
			endLag()
			expectSecondValue(s, edge, s.Path(path))
		})
	}
}
