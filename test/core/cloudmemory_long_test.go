//go:build core && linux

package core

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// It runs before the parallel tests, whose clocks it would disturb.
func TestCloudKeepsNoBodyThatNoNodeWants(t *testing.T) {
	const mostMiB = 30
	s := site.New(t, nil, binaries)
	large := s.Bulk("secrets", "large", 280, 500_000)
	s.Bulk("secrets", "many", 4000, 5000)
	s.Secret("small")
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	follow(s, edge.API, s.Path("configmaps"))
	before := cloud.ResidentMiB()
	expectLittleGrowth := func(after string) {
		t.Helper()
		grown := cloud.PeakMiB() - before
		t.Logf("after %s, the cloud has grown by %.1f MiB at most", after, grown)
		s.Must(site.Expect(grown < mostMiB, "that is over %d MiB", mostMiB))
	}

	one := s.Path("secrets?fieldSelector=metadata.name%3Dsmall")
	watch := follow(s, edge.API, one)
	s.AwaitView(edge, one, "live")
	expectLittleGrowth("one small watch")

	s.DoMany(150, http.MethodPatch, func(i int) (string, string) {
		return large.Path(i), fmt.Sprintf(`{"metadata":{"labels":{"n":"%d"}}}`, i)
	})
	s.Patch(s.Path("secrets/small"), `{"stringData":{"key":"second"}}`)
	s.ExpectEvents(watch, "MODIFIED small")
	expectLittleGrowth("changes of others")

	s.Get(edge.API.With("Accept", api.AsTable), s.Path("secrets?limit=500"))
	s.Get(edge.API.With("Accept", api.AsMetadataList), s.Path("secrets?limit=5"))
	expectLittleGrowth("a glance at all of them")

	for i := range 3 {
		expectCurrent(s, edge.API, large.Path(i))
	}
	watches := s.Metric(s.Cluster, "apiserver_longrunning_requests", `resource="secrets"`, `verb="WATCH"`, `scope="resource"`)
	s.Must(site.Expect(watches == 0 && s.Metric(cloud.Admin, "metarelay_cloud_relists_total") == 0, "there are %v watches of single names, or the cloud has listed again", watches))
}
