package trust

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

const nameInUse = "another machine uses"

// expectKeptOut waits for a node's link to go, and for its next attempt to be refused.
func expectKeptOut(s *site.Site, edge *relay.Edge) {
	s.T.Helper()
	s.Crash(edge.Process)
	s.Until("the node to be told that it is revoked", func() bool {
		return strings.Contains(s.Get(edge.Admin, "/status").Get("link.problem").Str, "revoked")
	})
}

func TestRevocationHoldsAfterTheClusterIsRestored(t *testing.T) {
	s := newCluster(t)
	cloud := s.Cloud()
	after, before := s.Edge(cloud, "revoked-after"), s.Edge(cloud, "revoked-before")
	pardoned := s.Edge(cloud, "pardoned")
	s.Command(cloud, "node", "revoke", pardoned.Name)
	pardoned.Kill()
	s.Must(s.Plane.Backup(t.Context()))
	s.DoMany(600, http.MethodPost, func(i int) (string, string) {
		return s.Path("configmaps"), fmt.Sprintf(`{"metadata":{"name":"lost-%d"}}`, i)
	})
	late := s.Edge(cloud, "joined-since")
	pardoned = twinOf(s, cloud, pardoned, s.Command(cloud, "token", "create", "--node="+pardoned.Name))
	s.Start(pardoned.Process)
	s.Command(cloud, "node", "revoke", before.Name)
	s.Until("the link to be dropped", func() bool { return !before.Online(t.Context()) })

	s.Must(s.Plane.Restore(t.Context()))
	s.Until("the revocation to be put back", func() bool { return s.ListedNode(cloud, before.Name).Get("state").Str == "revoked" })
	s.Until("the later join to be put back", func() bool { return s.ListedNode(cloud, late.Name).Exists() })
	s.Until("the rejoin to be put back", func() bool { return s.ListedNode(cloud, pardoned.Name).Get("state").Str != "revoked" })
	for _, edge := range []*relay.Edge{after, late} {
		s.Command(cloud, "node", "revoke", edge.Name)
		s.Until("the link to be dropped", func() bool { return !edge.Online(t.Context()) })
	}
	// Each still has the join token that it came with.
	s.Crash(cloud.Process)
	for _, edge := range []*relay.Edge{after, before, late} {
		expectKeptOut(s, edge)
	}
	s.AwaitOnline(pardoned)
}

// twinOf returns an edge, not yet started, with the name of another.
func twinOf(s *site.Site, cloud *relay.Cloud, edge *relay.Edge, token string) *relay.Edge {
	twin := s.NewEdge(cloud, "twin", "--node-name="+edge.Name, "--token="+token)
	twin.Name = edge.Name
	return twin
}

// expectOneServed lets a twin try several times, and checks that the first machine keeps its connection.
func expectOneServed(s *site.Site, cloud *relay.Cloud, first, twin *relay.Edge) {
	s.T.Helper()
	connections, attempts := first.Link.Connections(), twin.Link.Connections()
	s.AwaitLog(twin, nameInUse)
	s.Until("more attempts", func() bool { return twin.Link.Connections() >= attempts+5 })
	if !first.Online(s.T.Context()) || first.Link.Connections() != connections || twin.Online(s.T.Context()) {
		s.T.Fatalf("the machines take turns: the first has connected %d more times", first.Link.Connections()-connections)
	}
	s.AwaitLog(first, nameInUse)
	s.AwaitLog(cloud, nameInUse)
	s.Eventually("node list to tell", func() error {
		node := s.ListedNode(cloud, first.Name)
		return site.Expect(node.Get("state").Str == "online" && strings.Contains(node.Get("problem").Str, nameInUse), "it says %s", node)
	})
	if table := s.Command(cloud, "node", "list"); !strings.Contains(table, nameInUse) {
		s.T.Errorf("the table does not tell:\n%s", table)
	}
	if s.Metric(cloud.Admin, "metarelay_cloud_refusals_total", `"name-in-use"`) == 0 {
		s.T.Error("the alert's metric has not counted")
	}
}

func TestOfTwoMachinesWithOneDataDirectoryOneIsServed(t *testing.T) {
	for _, replicas := range []int{1, 2} {
		t.Run(fmt.Sprint(replicas, " replicas"), func(t *testing.T) {
			s := newSite(t)
			cloud := s.Cloud()
			first := s.Edge(cloud, "edge")
			if replicas == 2 {
				cloud = s.Cloud()
			}
			twin := twinOf(s, cloud, first, "")
			s.Must(first.Stop())
			s.Must(os.CopyFS(twin.DataDir, os.DirFS(first.DataDir)))
			s.Start(first.Process)
			s.AwaitOnline(first)
			s.Until("the node to be listed", func() bool { return s.ListedNode(cloud, first.Name).Get("state").Str == "online" })
			s.Start(twin.Process)
			expectOneServed(s, cloud, first, twin)

			first.Kill()
			s.AwaitOnline(twin)
		})
	}
}

func TestMachineWhoseSlowLinkIsBusyKeepsItsName(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	first := s.Edge(cloud, "edge")
	twin := twinOf(s, cloud, first, "")
	s.Must(first.Stop())
	s.Must(os.CopyFS(twin.DataDir, os.DirFS(first.DataDir)))
	s.Start(first.Process)
	s.AwaitOnline(first)
	w, random := s.Watch(first.API, s.Path("configmaps")), rand.New(rand.NewPCG(1, 1))
	download := func(name string) {
		s.Create(s.Path("configmaps"), `{"metadata":{"name":%q},"data":{"k":%q}}`, name, workload.Noise(random, 900_000))
	}
	// The first download opens the link's window, so that the second fills the slow path for minutes.
	download("fast")
	s.ExpectEvents(w, "ADDED fast")
	first.Link.Set(faultlink.Conditions{BitsPerSecond: 64_000})
	before, connections := first.Link.Bytes(), first.Link.Connections()
	download("slow")
	s.Until("the download to begin", func() bool { return first.Link.Bytes() > before+8000 })
	s.Start(twin.Process)
	s.AwaitLog(cloud, nameInUse)
	if first.Link.Connections() != connections || !first.Online(t.Context()) {
		t.Error("the first machine has lost its link")
	}
	s.AwaitMetric(cloud.Admin, 0, "metarelay_cloud_drops_total", "link_replaced")
}

func TestTwoMachinesWithOneJoinTokenDoNotTakeTurns(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	token := s.Command(cloud, "token", "create", "--node="+s.NodeName("edge"))
	displaced := s.Edge(cloud, "edge", "--token="+token)
	successor := twinOf(s, cloud, displaced, token)
	s.Start(successor.Process)
	s.AwaitOnline(successor)
	expectOneServed(s, cloud, successor, displaced)
}

func TestNodeWhoseOldConnectionHasDiedGetsInAtItsFirstAttempt(t *testing.T) {
	s := newSite(t)
	cloud, other := s.Cloud(), s.Cloud()
	edge := s.Edge(cloud, "edge")
	for _, next := range []*relay.Cloud{cloud, other} {
		// As after a power cut, the cloud hears nothing of the old connection's end.
		edge.Link.Abandon()
		edge.Kill()
		edge.Link.Retarget(next.Address)
		connections := edge.Link.Connections()
		s.Start(edge.Process)
		s.AwaitOnline(edge)
		if attempts := edge.Link.Connections() - connections; attempts != 1 {
			t.Fatalf("the node took %d attempts", attempts)
		}
	}
	s.AwaitMetric(cloud.Admin, 2, "metarelay_cloud_drops_total")
	s.AwaitMetric(other.Admin, 0, "metarelay_cloud_drops_total")
	if strings.Contains(cloud.Output()+other.Output()+edge.Output(), nameInUse) {
		t.Error("the node was taken for another machine")
	}
}
