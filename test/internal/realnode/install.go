//go:build linux

package realnode

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const (
	// CloudName is CloudAddress in each node's /etc/hosts.
	CloudName = "relay.example.com"
	// EdgeUnit is the edge's service.
	EdgeUnit = "metarelay-edge"
)

// InstallCloud installs the chart with its defaults and the cluster's CA for joins, and gives its Service CloudAddress.
// The shops are cordoned meanwhile: until they have joined, nothing tells them from the cloud's node.
func (c *Cluster) InstallCloud() {
	c.T.Helper()
	c.cordonShops(true)
	defer c.cordonShops(false)
	c.Must(c.Helm("install", "metarelay", "deploy/chart", "--create-namespace", "--set=image.repository="+relayRepository+",image.tag="+relayTag,
		"--set-file=relay.joinCA="+c.Plane.CAFile))
	c.Patch("/api/v1/namespaces/"+c.SystemNamespace()+"/services/metarelay-cloud/status", `{"status":{"loadBalancer":{"ingress":[{"ip":%q}]}}}`, CloudAddress)
	c.AwaitRollout(c.SystemNamespace(), "deployment/metarelay-cloud")
}

func (c *Cluster) cordonShops(cordoned bool) {
	for _, n := range c.Shops {
		c.Patch("/api/v1/nodes/"+n.Name, `{"spec":{"unschedulable":%t}}`, cordoned)
	}
}

// AwaitRollout waits until a workload's pods are all new and available.
func (c *Cluster) AwaitRollout(namespace, workload string) {
	c.T.Helper()
	_, err := c.Kubectl("", "rollout", "status", "--namespace="+namespace, "--timeout="+Patience.String(), workload)
	c.Must(err)
}

// JoinToken asks the cloud's Deployment for a node's token.
func (c *Cluster) JoinToken(n *Node) (string, error) {
	return c.cloudCommand("token", "create", "--node", n.Name)
}

func (c *Cluster) cloudCommand(args ...string) (string, error) {
	output, err := c.Kubectl("", append([]string{"exec", "--namespace=" + c.SystemNamespace(), "deploy/metarelay-cloud", "--", "metarelay-cloud"}, args...)...)
	return strings.TrimSpace(output), err
}

// InstallEdges runs the commands of the page on installing, on each shop, and waits for their links.
// The first shop joins with a token. The others have the page's file for a fleet, and join with their kubelets' certificates.
func (c *Cluster) InstallEdges() {
	c.T.Helper()
	steps, err := tools.Documented("docs/install.md", "sh", "systemctl enable --now "+EdgeUnit)
	c.Must(err)
	program, programErr := os.ReadFile(c.Binaries.Edge)
	unit, unitErr := os.ReadFile(filepath.Join(tools.Root(), "deploy", EdgeUnit+".service"))
	c.Must(errors.Join(programErr, unitErr))
	c.Each(c.Shops, func(n *Node) error {
		script, err := c.fillIn(steps, n)
		if err := errors.Join(err, n.WriteFile("root/metarelay-edge-linux-arm64", program, 0o644), n.WriteFile("root/"+EdgeUnit+".service", unit, 0o644)); err != nil {
			return err
		}
		_, err = n.Shell(c.T.Context(), script)
		return err
	})
	for _, n := range c.Shops {
		c.AwaitLink(n, true)
	}
}

var settingsInSteps = regexp.MustCompile(`(?s)<<EOF\n.*\nEOF\n`)

func (c *Cluster) fillIn(steps string, n *Node) (string, error) {
	if n == c.Shops[0] {
		token, err := c.JoinToken(n)
		return strings.NewReplacer("TOKEN", token, "shop-1", n.Name).Replace(steps), err
	}
	settings, settingsErr := tools.Documented("docs/install.md", "yaml", "join-cert-file")
	pin, pinErr := c.cloudCommand("ca", "pin")
	return settingsInSteps.ReplaceAllLiteralString(steps, "<<EOF\n"+strings.Replace(settings, "PIN", pin, 1)+"EOF\n"), errors.Join(settingsErr, pinErr)
}

// AwaitLink waits until a node's edge says that its link is up, or that it is down.
func (c *Cluster) AwaitLink(n *Node, up bool) {
	c.T.Helper()
	admin := n.Client(api.New("http://127.0.0.1:10552", ""))
	defer admin.HTTP.CloseIdleConnections()
	c.Await(fmt.Sprintf("the link of %s to be up: %t", n.Name, up), func() error {
		status := admin.Get(c.T.Context(), "/status")
		return errors.Join(status.Err(), site.Expect(status.Get("link.up").Bool() == up, "it is %s", status.Get("link")))
	})
}

// Edge returns a client of the edge's secure port, on the node. It lasts until the power is cut.
func (n *Node) Edge(token string) api.Client {
	return n.Client(api.New("https://127.0.0.1:10551", token))
}
