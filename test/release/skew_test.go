//go:build release

package release

import (
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestReleasedEdgeWorksWithTodaysCloud(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		expectToWorkTogether(t, relay.Binaries{Cloud: today.Cloud, Edge: release.Edge})
	})
}

func TestTodaysEdgeWorksWithTheReleasedCloud(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		expectToWorkTogether(t, relay.Binaries{Cloud: release.Cloud, Edge: today.Edge})
	})
}

func TestTodaysEdgeHoldsAPageThatIsAWholeCollectionWithTheReleasedCloud(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		s := site.New(t, plane, relay.Binaries{Cloud: release.Cloud, Edge: today.Edge})
		edge := s.Edge(s.Cloud("--namespaces="+s.Namespace), "edge")
		maps := s.Bulk("configmaps", "paged", 10, 100_000)
		page, before := maps.URI+"&limit=500", edge.Link.Bytes()
		s.Get(edge.API, page)
		s.Get(edge.API, page)
		if crossed := edge.Link.Bytes() - before; crossed > 1_500_000 {
			t.Errorf("%d bytes crossed for two reads of 1 MB", crossed)
		}
		s.Cut(edge)
		s.Must(difference(s.Get(edge.API, page), s.Get(s.Cluster, page)))
	})
}

func TestWatchOfMetadataOutlastsAWiderViewWithTheReleasedCloud(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		s := site.New(t, plane, relay.Binaries{Cloud: release.Cloud, Edge: today.Edge})
		edge := s.Edge(s.Cloud("--namespaces="+s.Namespace), "edge", "--view-idle-time=2s")
		s.ConfigMap("a", `"watched":""`)
		all := s.Path("configmaps")
		s.Get(edge.API, all)
		w := s.Watch(edge.API.With("Accept", "application/json;as=PartialObjectMetadata;v=v1;g=meta.k8s.io"), all+"?labelSelector=watched")
		s.AwaitView(edge, all, "dormant")
		s.SetValue("a", "second")
		s.ExpectEvents(w, "ADDED a", "MODIFIED a")
		if restores := s.Metric(edge.Admin, "metarelay_edge_restores_total"); restores != 0 {
			t.Errorf("the node has seen %v restores", restores)
		}
	})
}

func expectToWorkTogether(t *testing.T, binaries relay.Binaries) {
	s := site.New(t, plane, binaries)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	awaitNodeState(s, cloud, edge, "online")
	awaitSignedCertificate(s, edge)

	expectEveryCallerToRead(s, edge)
	expectWritesToBeReadBack(s, edge)
	expectLostRightToEndReads(s, edge)
	expectOutagesToBeCaughtUp(s, cloud, edge)

	cloudCommand(s, cloud, "node", "revoke", edge.Name)
	awaitRevoked(s, edge)
}

// expectEveryCallerToRead also checks that the cloud's verdicts are enough for the node to serve them offline.
func expectEveryCallerToRead(s *site.Site, edge *relay.Edge) {
	c := newCallers(s, edge)
	c.awaitServed()
	s.Cut(edge)
	c.expectServed("offline")
	s.Mend(edge)
}

func expectWritesToBeReadBack(s *site.Site, edge *relay.Edge) {
	maps := s.Path("configmaps?labelSelector=written")
	w := s.Watch(edge.API, maps)
	s.Do(edge.API, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"own","labels":{"written":""}}}`)
	s.ExpectNames(edge.API, maps, "own")
	s.Do(edge.API, http.MethodPatch, s.Path("configmaps/own"), `{"data":{"value":"second"}}`)
	s.Must(difference(s.Get(edge.API, maps), s.Get(s.Cluster, maps)))
	s.Do(edge.API, http.MethodDelete, s.Path("configmaps/own"), "")
	s.ExpectNames(edge.API, maps, "")
	s.ExpectEvents(w, "ADDED own", "MODIFIED own", "DELETED own")
}

func expectLostRightToEndReads(s *site.Site, edge *relay.Edge) {
	account := s.Account("loser")
	binding := s.Allow(account.User, false, site.Rule("", "secrets", site.ReadAll))
	loser, secrets := edge.API.As(account.Token), s.Path("secrets")
	s.AwaitSame(loser, secrets)
	w := s.Watch(loser, secrets)
	s.Delete(binding)
	s.Until("the watch to end with its right", w.Ended)
	s.ExpectStatus(loser.Get(s.T.Context(), secrets), http.StatusForbidden)
}

func expectOutagesToBeCaughtUp(s *site.Site, cloud *relay.Cloud, edge *relay.Edge) {
	maps := s.Path("configmaps?labelSelector=outage")
	s.ConfigMap("a", `"outage":""`)
	s.AwaitSame(edge.API, maps)
	w := s.Watch(edge.API, maps+"&allowWatchBookmarks=true")

	// The cloud has the history, and replays it.
	s.Cut(edge)
	s.ConfigMap("b", `"outage":""`)
	s.SetValue("a", "second")
	s.ExpectNames(edge.API, maps, "a")
	s.Mend(edge)
	s.ExpectEvents(w, "ADDED a", "ADDED b", "MODIFIED a")

	// The cloud has lost the history, and the two find the difference.
	s.Cut(edge)
	s.Delete(s.Path("configmaps/a"))
	s.SetValue("b", "second")
	s.Crash(cloud.Process)
	s.Mend(edge)
	s.ExpectEvents(w, "ADDED a", "ADDED b", "MODIFIED a", "DELETED a", "MODIFIED b")
	s.AwaitSame(edge.API, maps)
	expectNoDownload(s, cloud, edge)
}
