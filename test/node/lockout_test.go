//go:build linux && node

package node

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

func testNoLockOut(s shop) {
	// Anybody who may make a Service can claim the cloud's address.
	const squatter = "squatter"
	s.Create(s.Path("services"), `{"metadata":{"name":%q},"spec":{"externalIPs":[%q],"selector":{"app":%q},"ports":[{"port":10011,"targetPort":8080}]}}`,
		squatter, realnode.CloudAddress, web)
	defer s.Delete(s.Path("services/" + squatter))
	s.Await("kube-proxy to hear of the Service", func() error { return site.Expect(len(s.proxiedTo(squatter)) > 0, "it has no rule") })
	if strings.Contains(s.proxyRules(), realnode.CloudAddress.String()) {
		s.T.Error("kube-proxy has a rule for the cloud's address")
	}
	began := time.Now()
	s.shell("systemctl restart " + realnode.EdgeUnit)
	s.AwaitLink(s.node, true)
	s.awaitRenewal()
	s.expectUndisturbed(began, till)
}

// The chart spreads its replicas, so the scheduler would rather take a shop than the node that has one already.
func testCloudRestart(c *realnode.Cluster) {
	began := time.Now()
	pods := "/api/v1/namespaces/" + c.SystemNamespace() + "/pods"
	watch := c.Watch(c.Cluster, pods+"?watch=true")
	_, err := c.Kubectl("", "rollout", "restart", "--namespace="+c.SystemNamespace(), "deployment/metarelay-cloud")
	c.Must(err)
	c.AwaitRollout(c.SystemNamespace(), "deployment/metarelay-cloud")
	placed := map[string]bool{}
	for _, event := range watch.Changes() {
		if node := event.Get("spec.nodeName").Str; node == c.CloudNode.Name {
			placed[event.Name] = true
		} else if node != "" {
			c.T.Fatalf("%s was put on %s", event.Name, node)
		}
	}
	if len(placed) != 4 {
		c.T.Errorf("the replicas, old and new, were %v", placed)
	}
	c.Await("the old replicas to end", func() error {
		left := c.Get(c.Cluster, pods).Get("items.#").Int()
		return site.Expect(left == 2, "there are %d", left)
	})
	for _, s := range shopsOf(c) {
		s.AwaitLink(s.node, true)
		s.awaitRenewal()
		s.expectUndisturbed(began, till, clerk)
	}
}

func TestEdgeDaemonSetIsUpgradedWithANodeOffline(t *testing.T) {
	t.Parallel()
	realnode.Run(t, func(sandbox *realnode.Sandbox) {
		c := sandbox.StartCluster(realnode.Options{Shops: []string{"shop-a", "shop-b", "shop-c"}})
		c.InstallCloud()
		secret := []string{"create", "secret", "generic", "metarelay-join-tokens", "--namespace=" + c.SystemNamespace()}
		for _, n := range c.Shops {
			token, err := c.JoinToken(n)
			c.Must(err)
			secret = append(secret, "--from-literal="+n.Name+"="+token)
			c.Patch("/api/v1/nodes/"+n.Name, `{"metadata":{"labels":{"node-role.kubernetes.io/edge":""}}}`)
		}
		_, err := c.Kubectl("", secret...)
		c.Must(err)
		upgrade := func(values string) {
			c.Must(c.Helm("upgrade", "metarelay", "deploy/chart", "--reuse-values", "--set="+values))
		}
		upgrade("edge.enabled=true,edge.cloud={" + realnode.CloudName + "}")
		const edges, newRequest = "app.kubernetes.io/component=edge", "11m"
		shops := shopsOf(c)
		for _, s := range shops {
			s.AwaitLink(s.node, true)
			s.Await("the edge's pod", func() error { return expectReady(s.pods(edges)) })
		}

		offline := shops[0]
		offline.cut()
		c.Await("the cluster to miss the node", func() error { return site.Expect(!isReady(offline.pods(edges)[0]), "its edge is ready") })
		upgrade("edge.resources.requests.cpu=" + newRequest)
		awaitUpgraded := func(s shop) {
			s.Await("the upgrade of "+s.Name, func() error {
				pods := s.pods(edges)
				return errors.Join(expectReady(pods), site.Expect(len(pods) == 1 && pods[0].Spec.Containers[0].Resources.Requests.Cpu().String() == newRequest, "it has %s", names(pods)))
			})
			s.AwaitLink(s.node, true)
		}
		for _, s := range shops[1:] {
			awaitUpgraded(s)
		}
		offline.mend()
		awaitUpgraded(offline)
	})
}
