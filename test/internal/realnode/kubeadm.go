//go:build linux

package realnode

import (
	"errors"
	"fmt"
	"os"

	"github.com/metarelay/metarelay/test/internal/site"
)

// kubeadmSettings fill manifests/kubeadm.yaml.
type kubeadmSettings struct{ Token, Version, Endpoint, Registry string }

// initScript has the phases of `kubeadm init` that follow the start of the control plane.
const initScript = `for phase in "upload-config all" bootstrap-token "addon kube-proxy"; do
	kubeadm init phase $phase --config=kubeadm.yaml --kubeconfig=admin.conf
done`

// joinNodes lets kubeadm fill the cluster, and join each node to it.
func (c *Cluster) joinNodes(settings kubeadmSettings) {
	c.T.Helper()
	config, err := Render(templates, "manifests/kubeadm.yaml", settings)
	c.Must(err)
	ca, err := os.ReadFile(c.Plane.CAFile)
	c.Must(err)
	first := c.CloudNode
	c.Must(errors.Join(
		first.WriteFile("root/kubeadm.yaml", []byte(config), 0o600), first.WriteFile("root/ca.crt", ca, 0o600),
		c.Remote.WriteKubeconfig(first.Path("root/admin.conf"), "/root/ca.crt"),
	))
	c.Shell(first, initScript)
	// kubeadm waits five seconds between its own tries.
	c.Await("the token's signature", func() error {
		data := c.Get(c.Cluster, "/api/v1/namespaces/kube-public/configmaps/cluster-info").Get("data").Map()
		return site.Expect(len(data) > 1, "cluster-info has none")
	})
	nodes := append([]*Node{first}, c.Shops...)
	c.Each(nodes, func(n *Node) error {
		_, err := n.Shell(c.T.Context(), fmt.Sprintf(`systemctl start containerd
			kubeadm join %s --token=%s --discovery-token-unsafe-skip-ca-verification --skip-phases=preflight`, settings.Endpoint, settings.Token))
		return err
	})
	for _, n := range nodes {
		c.AwaitReady(n)
		c.Patch("/api/v1/nodes/"+n.Name, `{"metadata":{"labels":{%q:%q}}}`, SiteLabel, n.Name)
	}
	c.AwaitRollout("kube-system", "daemonset/kube-proxy")
	c.Await("the default service account", func() error { return c.Cluster.Get(c.T.Context(), c.Path("serviceaccounts/default")).Err() })
}

// AwaitReady waits until the cluster has a node as ready, and has lifted the taints of its absence.
func (c *Cluster) AwaitReady(n *Node) {
	c.T.Helper()
	c.Await(n.Name+" to be ready", func() error {
		node := c.Cluster.Get(c.T.Context(), "/api/v1/nodes/"+n.Name)
		ready := node.Get(`status.conditions.#(type=="Ready")`)
		return errors.Join(node.Err(), site.Expect(ready.Get("status").Str == "True", "its condition is %s", ready),
			site.Expect(!node.Get(`spec.taints.#(effect=="NoExecute")`).Exists(), "its taints are %s", node.Get("spec.taints")))
	})
}
