//go:build linux

package realnode

import (
	"net"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// Cluster is a control plane and a cloud in the sandbox's own network, with a router to its nodes.
type Cluster struct {
	*site.Site
	Cloud *relay.Cloud
	// Remote is the apiserver as an administrator at a node reaches it.
	Remote api.Client

	network *Network
	router  router
	cgroups cgroups
	nodes   byte
}

// StartCluster starts the sandbox's one cluster, with no nodes. It has no scheduler and no controllers.
func (s *Sandbox) StartCluster(apiserverFlags ...string) *Cluster {
	t := s.t
	t.Helper()
	network, err := currentNetwork()
	must(t, err)
	router, err := newRouter()
	must(t, err)
	must(t, router.attach(network, 0))
	binaries, err := relay.Build(t.Context(), t.TempDir())
	must(t, err)
	plane, err := controlplane.StartWith(t.Context(), t.TempDir(), t.Logf, controlplane.Options{
		Address: network.Address, APIServerFlags: append([]string{"--enable-admission-plugins=NodeRestriction"}, apiserverFlags...),
	})
	must(t, err)
	t.Cleanup(plane.Stop)
	c := &Cluster{Site: site.New(t, plane, binaries), network: network, router: router, cgroups: s.cgroups}
	c.Remote = api.New("https://"+c.reachable(strings.TrimPrefix(plane.Admin.URL, "https://")), plane.Admin.Token)
	c.Cloud = c.NewCloud("")
	c.Cloud.Address = c.reachable(c.Cloud.Address)
	c.Cloud.Args = append(c.Cloud.Args, "--listen="+c.Cloud.Address)
	c.Start(c.Cloud.Process)
	return c
}

// reachable returns the same port at the address that nodes reach.
func (c *Cluster) reachable(loopback string) string {
	_, port, err := net.SplitHostPort(loopback)
	c.Must(err)
	return net.JoinHostPort(c.network.Address.String(), port)
}

// StartEdge starts an edge in a node's network and under its name, and waits for the link. Its API calls as an administrator.
func (c *Cluster) StartEdge(n *Node, flags ...string) *relay.Edge {
	c.T.Helper()
	edge, err := c.Binaries.NewEdgeDialing(c.T.Context(), c.Dir, c.Cloud, c.Cloud.Address, n.Name, flags...)
	c.Must(err)
	edge.Spawn = n.Spawn
	edge.API, edge.Plain, edge.Admin = n.Client(edge.API.As(c.Cluster.Token)), n.Client(edge.Plain), n.Client(edge.Admin)
	c.Watchover(edge.Process)
	c.Start(edge.Process)
	c.AwaitOnline(edge)
	return edge
}
