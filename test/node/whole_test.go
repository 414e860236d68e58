//go:build linux && node

package node

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
	"github.com/metarelay/metarelay/test/internal/site"
)

var (
	seed   = flag.Uint64("seed", 1, "decides when the link and the power are cut")
	rounds = flag.Int("rounds", 2, "how many outages each shop has with cuts at random moments")
)

// The steps share one cluster, and each leaves the shops working. They can be left out with -run, but "offline" needs the first outage, which restarts CoreDNS.
func TestWholeNode(t *testing.T) {
	realnode.Run(t, func(sandbox *realnode.Sandbox) {
		c := sandbox.StartCluster(realnode.Options{Shops: []string{"shop-a", "shop-b"}})
		c.InstallCloud()
		openShops(c)
		c.InstallEdges()
		attach(c)
		a, b := c.Shops[0], c.Shops[1]
		together(t, c, "pods", part{a.Name, a, testUnmodifiedPods}, part{b.Name, b, testUnmodifiedPods})
		// This comes early, while the pods from before the move have never been restarted.
		together(t, c, "first outage", part{"power cut", a, outage{}.test}, part{"power on", b, testOutageWithPowerOn})
		together(t, c, "callers", part{"rights", a, func(s shop) { testRights(s, shopOf(s.T, c, b)) }}, part{"opt-out", b, testOptOut})
		t.Run("sites", func(t *testing.T) { testSites(shopOf(t, c, a), shopOf(t, c, b)) })
		together(t, c, "restarts", part{"edge", a, testNoLockOut}, part{"kubelet", b, testCertificateRotation})
		together(t, c, "offline", part{"endpoints and Events", a, testOfflineEndpointsAndEvents}, part{"expired certificate", b, testBootWithAnExpiredCertificate})
		t.Run("cloud restart", func(t *testing.T) { testCloudRestart(c.For(t)) })
		random := rand.New(rand.NewPCG(*seed, 0))
		for round := 1; round <= *rounds; round++ {
			odd := round%2 == 1
			together(t, c, fmt.Sprintf("seed %d round %d", *seed, round), part{a.Name, a, randomOutage(random, odd).test}, part{b.Name, b, randomOutage(random, !odd).test})
		}
		together(t, c, "leaving", part{"detach", a, testDetach}, part{"drain and evict", b, testDeletionUnderAutonomy})
	})
}

// part is a test of one shop.
type part struct {
	name string
	node *realnode.Node
	test func(shop)
}

// together runs tests at the same time, since most of what they do is to wait.
func together(t *testing.T, c *realnode.Cluster, name string, parts ...part) {
	t.Run(name, func(t *testing.T) {
		for _, p := range parts {
			t.Run(p.name, func(t *testing.T) {
				t.Parallel()
				p.test(shopOf(t, c, p.node))
			})
		}
	})
}

// afterTest is a context for cleanups, which run when the test's own has ended.
func afterTest(t testing.TB) context.Context { return context.WithoutCancel(t.Context()) }

func shopsOf(c *realnode.Cluster) (shops []shop) {
	for _, n := range c.Shops {
		shops = append(shops, shopOf(c.T, c, n))
	}
	return shops
}

// openShops starts the pods of a cluster that has no edges yet.
func openShops(c *realnode.Cluster) {
	testdata := os.DirFS("testdata")
	common, err := realnode.Render(testdata, "common.yaml", "")
	c.Must(err)
	c.Apply(common)
	c.StartDNS()
	confineByTrafficPolicy(c, "Local")
	for _, s := range shopsOf(c) {
		volumes, err := realnode.Render(testdata, "volumes.yaml", s.Name)
		c.Must(err)
		c.Apply(volumes)
		c.Must(s.node.WriteFile("/srv/stock/value", []byte("stock of "+s.Name), 0o644))
		c.Must(os.Mkdir(s.node.Path(probe.Dir), 0o755))
		c.Await("the claim to be bound", func() error {
			phase := c.Get(c.Cluster, c.Path("persistentvolumeclaims/"+s.Name)).Get("status.phase").Str
			return site.Expect(phase == "Bound", "it is %s", phase)
		})
		s.createDeployment(workload{app: web})
		s.createPod(workload{app: till, args: []string{"--call=http://" + web}, stocked: true})
		s.createPod(workload{app: veteran, args: []string{"--read=" + s.settingsPath()}})
	}
	for _, s := range shopsOf(c) {
		s.awaitPods(web, 2)
		s.awaitSuccess(s.nameOf(till), ever)
		s.awaitSuccess(s.nameOf(veteran), ever)
	}
}

func confinedServices(c *realnode.Cluster) []string {
	return []string{c.Path("services/" + web), "/api/v1/namespaces/kube-system/services/kube-dns"}
}

// confineByTrafficPolicy is how a shop's calls stay in the shop while its kube-proxy is not behind the edge.
func confineByTrafficPolicy(c *realnode.Cluster, policy string) {
	for _, service := range confinedServices(c) {
		c.Patch(service, `{"spec":{"internalTrafficPolicy":%q}}`, policy)
	}
}
