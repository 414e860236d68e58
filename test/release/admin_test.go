//go:build release

package release

import (
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// observe runs a version, and returns what its admin ports and its commands' JSON show, by topic.
func observe(t *testing.T, b build, paths []string) map[string]facts {
	s := site.New(t, plane, b.Binaries)
	cloud := s.Cloud("--pprof")
	edge := s.Edge(cloud, "edge", "--pprof", "--view="+s.Path("secrets"))
	exercise(s, cloud, edge)

	status := func() facts {
		printed := output(t, b.Edge, "status", "--output=json", "--admin-listen="+strings.TrimPrefix(edge.Admin.URL, "http://"))
		return jsonFacts("", gjson.Parse(printed))
	}
	shown := map[string]facts{
		"cloud's routes":  routeFacts(t, cloud.Admin, paths),
		"edge's routes":   routeFacts(t, edge.Admin, paths),
		"cloud's metrics": metricFacts(string(s.Get(cloud.Admin, "/metrics").Body)),
		"edge's metrics":  metricFacts(string(s.Get(edge.Admin, "/metrics").Body)),
		"node list":       jsonFacts("", nodeList(s, cloud)),
		"status":          status(),
	}
	s.Cut(edge)
	shown["edge's routes offline"] = routeFacts(t, edge.Admin, paths)
	shown["status offline"] = status()
	return shown
}

// exercise brings out the metrics and the JSON keys that an idle relay leaves out.
func exercise(s *site.Site, cloud *relay.Cloud, edge *relay.Edge) {
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ConfigMap("a")
	s.ExpectEvents(w, "ADDED a")
	s.ExpectStatus(edge.API.As("wrong").Get(s.T.Context(), s.Path("configmaps")), http.StatusUnauthorized)
	s.Until("the view that the node may not read to show its problem", func() bool {
		return len(s.Get(edge.Admin, "/status").Get("views.#.problem").Array()) > 0
	})
	s.Until("the node's report to be recorded", func() bool { return listedNode(s, cloud, edge).Get("views").Int() > 0 })
}

func TestAdminRoutesMetricsAndJSONKeysAreKept(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		paths := possibleRoutes(t, release)
		before, after := observe(t, release, paths), observe(t, today, paths)
		for topic := range before {
			t.Run(topic, func(t *testing.T) { expectKept(t, before[topic], after[topic]) })
		}
	})
}
