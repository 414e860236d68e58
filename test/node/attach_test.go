//go:build linux && node

package node

import (
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	edgeKubeconfig    = "/var/lib/metarelay/kubelet.conf"
	kubeadmKubeconfig = "/etc/kubernetes/kubelet.conf"
	// edgeAddress is the link-local address of the docs' steps.
	edgeAddress = "169.254.20.51:10551"
)

// attach takes the documented steps for every shop, and checks that the pods which run notice nothing.
func attach(c *realnode.Cluster) {
	for _, s := range shopsOf(c) {
		if !strings.Contains(s.proxyRules(), realnode.CloudAddress.String()) {
			c.T.Errorf("kube-proxy on %s leaves the cloud's address alone by itself, so no lock-out is tested", s.Name)
		}
	}
	began := time.Now()
	c.Each(c.Shops, func(n *realnode.Node) error {
		_, err := n.Shell(c.T.Context(), "metarelay-edge kubelet attach")
		return err
	})
	c.T.Logf("attach took %.0f s", time.Since(began).Seconds())
	for _, service := range confinedServices(c) {
		c.Patch(service, `{"metadata":{"annotations":{"metarelay.io/topology":%q}}}`, realnode.SiteLabel)
	}
	for _, s := range shopsOf(c) {
		c.Patch("/api/v1/nodes/"+s.Name, `{"metadata":{"annotations":{"metarelay.io/autonomy":"720h"}}}`)
		s.createPod(workload{app: clerk, args: []string{"--read=" + s.settingsPath()}})
		s.expectKubeletUses(edgeKubeconfig)
		s.awaitProxyHasCloud(false)
	}
	// From here on only the annotation keeps a till from the pods of the other shop, which it cannot reach.
	confineByTrafficPolicy(c, "Cluster")
	for _, s := range shopsOf(c) {
		s.awaitSuccess(s.nameOf(clerk), ever)
		s.awaitRenewal()
		if checked := s.shell("metarelay-edge check"); !strings.Contains(checked, "it is behind the edge, which holds") || strings.Contains(checked, "To mend it") {
			c.T.Errorf("the check on %s says:\n%s", s.Name, checked)
		}
		s.expectUndisturbed(began, till, veteran)
	}
}

func testDetach(s shop) {
	confineByTrafficPolicy(s.Cluster, "Local")
	s.Must(s.node.Fence(s.T.Context()))
	if _, err := s.node.Shell(s.T.Context(), "metarelay-edge kubelet detach"); err == nil || !strings.Contains(err.Error(), "would not reach the apiserver") {
		s.T.Errorf("without a way to the apiserver, detach gives %v", err)
	}
	s.expectKubeletUses(edgeKubeconfig)
	s.Must(s.node.Unfence(s.T.Context()))
	began := s.awaitSuccess(s.nameOf(veteran), time.Now())
	s.shell("metarelay-edge kubelet detach")
	s.expectKubeletUses(kubeadmKubeconfig)
	s.awaitProxyHasCloud(true)
	s.awaitRenewal()
	const newcomer = "newcomer"
	s.createPod(workload{app: newcomer, args: []string{"--read=" + s.settingsPath()}})
	s.awaitSuccess(s.nameOf(newcomer), ever)
	if address := s.lastStart(s.nameOf(newcomer)).APIAddress; address != "10.96.0.1:443" {
		s.T.Errorf("a new pod is sent to %s", address)
	}
	s.expectUndisturbed(began, till, veteran, clerk)
	// The pods that began behind the edge still need its link.
	s.shell("systemctl restart " + realnode.EdgeUnit)
	s.AwaitLink(s.node, true)
}

func (s shop) expectUndisturbed(since time.Time, apps ...string) {
	s.T.Helper()
	for _, app := range apps {
		s.expectNoFailure(s.nameOf(app), since)
		s.expectNoStart(since, s.nameOf(app))
	}
}

func (s shop) expectKubeletUses(kubeconfig string) {
	s.T.Helper()
	if args := s.shell(`tr '\0' ' ' </proc/$(systemctl show --property=MainPID --value kubelet)/cmdline`); !strings.Contains(args, " --kubeconfig="+kubeconfig) {
		s.T.Fatalf("the kubelet of %s runs as %s", s.Name, args)
	}
}

func (s shop) awaitProxyHasCloud(want bool) {
	s.T.Helper()
	s.Await("kube-proxy to follow the kubelet", func() error {
		has := strings.Contains(s.proxyRules(), realnode.CloudAddress.String())
		return site.Expect(has == want, "it has the cloud's address: %t", has)
	})
}

// awaitRenewal waits for the kubelet's next heartbeat.
func (s shop) awaitRenewal() {
	s.T.Helper()
	since := time.Now()
	s.Await("the kubelet to renew its Lease", func() error {
		renewed := s.Get(s.Cluster.Cluster, "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/"+s.Name).Get("spec.renewTime").Time()
		return site.Expect(renewed.After(since), "it last did at %s", clock(renewed))
	})
}
