package e2e

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

func awaitListed(s *site.Site, cloud *relay.Cloud, name, state string, views int64) (node gjson.Result) {
	s.T.Helper()
	s.Eventually(name+" to be listed as "+state, func() error {
		node = s.ListedNode(cloud, name)
		return site.Expect(node.Get("state").Str == state && node.Get("views").Int() == views, "it is %s", node)
	})
	return node
}

func nodeRecords(s *site.Site) gjson.Result {
	return s.Get(s.Cluster, "/apis/coordination.k8s.io/v1/namespaces/"+s.SystemNamespace()+"/leases?labelSelector=metarelay.io/role%3Dnode").Get("items")
}

func TestNodeListFollowsANodeThroughFailoverWithoutSteadyWrites(t *testing.T) {
	s := newSite(t)
	first, second := s.Cloud(site.QuickElection...), s.Cloud(site.QuickElection...)
	// The first address never answers, and the link of the test's own leads to the first replica.
	edge := s.NewEdge(first, "edge", "--cloud=https://"+second.Address)
	edge.Args[0] = "--cloud=" + process.FreeAddress() + "," + edge.Link.Address
	s.Start(edge.Process)
	s.AwaitOnline(edge)
	w := s.Watch(edge.API, s.Path("configmaps"))
	before := awaitListed(s, second, edge.Name, "online", 1)
	if left := time.Until(before.Get("certificateExpires").Time()); left < 89*24*time.Hour || before.Get("version").Str == "" || !strings.Contains(first.Output(), before.Get("replica").Raw) {
		t.Errorf("the node is listed as %s", before)
	}
	if table, err := first.Command(t.Context(), "node", "list"); err != nil || !regexp.MustCompile(`^NAME +STATE.*\n`+edge.Name+` +online `).MatchString(table) {
		t.Errorf("the table is %q, %v", table, err)
	}

	// The replicas' own Leases are the clock here.
	records, replicas := nodeRecords(s).Raw, s.Watch(s.Cluster, "/apis/coordination.k8s.io/v1/namespaces/"+s.SystemNamespace()+"/leases?labelSelector=metarelay.io/role%3Dreplica")
	s.ConfigMap("a")
	s.Until("a few renewals", func() bool { return len(replicas.Changes()) >= 8 })
	if now := nodeRecords(s).Raw; now != records {
		t.Errorf("a steady node's record went from %s to %s", records, now)
	}

	first.Kill()
	s.ConfigMap("b")
	s.ExpectEvents(w, "ADDED a", "ADDED b")
	s.Until("the node to be listed at the second replica", func() bool {
		node := s.ListedNode(second, edge.Name)
		return node.Get("state").Str == "online" && strings.Contains(second.Output(), "replica="+node.Get("replica").Raw) && node.Get("replica").Str != before.Get("replica").Str
	})

	// A replica that dies with its node cannot say so. The next leader does.
	second.Kill()
	edge.Kill()
	s.Start(first.Process)
	s.Until("the leader to mend the record", func() bool { return !strings.Contains(nodeRecords(s).Get(`0.metadata.annotations`).Raw, "replica") })
	awaitListed(s, first, edge.Name, "offline", 1)
	_, err := first.Command(t.Context(), "node", "revoke", edge.Name)
	s.Must(err)
	awaitListed(s, first, edge.Name, "revoked", 1)
}

func TestLeaderDeletesExpiredTokensAlone(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	secrets := "/api/v1/namespaces/" + s.SystemNamespace() + "/secrets/metarelay-token-"
	expired, valid := secrets+strings.Split(createToken(s, cloud), ".")[1], secrets+strings.Split(createToken(s, cloud), ".")[1]
	s.Patch(expired, `{"stringData":{"expires":"2001-01-01T00:00:00Z"}}`)
	s.Until("the token to go", func() bool { return s.Cluster.Get(t.Context(), expired).Code == http.StatusNotFound })
	s.Get(s.Cluster, valid)
}

func TestListingInAMistypedNamespaceSaysSoAndMakesNothing(t *testing.T) {
	s := newSite(t)
	for _, noun := range []string{"node", "token"} {
		if _, err := s.NewCloud("").Command(t.Context(), noun, "list"); err == nil || !strings.Contains(err.Error(), "check --system-namespace") {
			t.Errorf("%s list gives %v", noun, err)
		}
	}
	s.ExpectStatus(s.Cluster.Get(t.Context(), "/api/v1/namespaces/"+s.SystemNamespace()), http.StatusNotFound)
}

func TestSIGTERMTurnsAReplicaUnreadyAndLetsItsNodesGoOneByOne(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	var nodes []*simnode.Node
	for i := range 8 {
		nodes = append(nodes, s.SimulatedNode(cloud, fmt.Sprint("node-", i)))
	}
	latecomer := s.Join(cloud, "late")
	linked := func() int {
		return len(slices.DeleteFunc(slices.Clone(nodes), func(n *simnode.Node) bool { return !n.Connected() }))
	}
	cloud.Signal(syscall.SIGTERM)
	s.Until("the replica to be unready", func() bool {
		return strings.Contains(string(cloud.Admin.Get(t.Context(), "/readyz").Body), "[-]shutdown failed")
	})
	if _, err := latecomer.Dial(t.Context(), cloud.Address); err == nil || !strings.Contains(err.Error(), "503") {
		t.Errorf("a node that comes now gets %v", err)
	}
	counts := map[int]bool{}
	s.Until("the nodes to go", func() bool { counts[linked()] = true; return counts[0] })
	if code := cloud.Wait(site.Patience); code != 0 || len(counts) < 4 {
		t.Errorf("exit code %d, and the nodes left in the steps %v", code, counts)
	}
}
