//go:build linux

package realnode

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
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

// InstallCloud installs the chart with its defaults, and gives its Service CloudAddress.
// The shops are cordoned meanwhile: until they have joined, nothing tells them from the cloud's node.
func (c *Cluster) InstallCloud() {
	c.T.Helper()
	c.cordonShops(true)
	defer c.cordonShops(false)
	c.Must(c.Helm("install", "metarelay", "deploy/chart", "--create-namespace", "--set=image.repository="+relayRepository+",image.tag="+relayTag))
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
	token, err := c.Kubectl("", "exec", "--namespace="+c.SystemNamespace(), "deploy/metarelay-cloud", "--", "metarelay-cloud", "token", "create", "--node", n.Name)
	return strings.TrimSpace(token), err
}

// InstallEdges runs the commands of the page on installing, on each shop, and waits for their links.
func (c *Cluster) InstallEdges() {
	c.T.Helper()
	steps, err := documentedSteps("docs/install.md", "systemctl enable --now "+EdgeUnit)
	c.Must(err)
	program, programErr := os.ReadFile(c.Binaries.Edge)
	unit, unitErr := os.ReadFile(filepath.Join(tools.Root(), "deploy", EdgeUnit+".service"))
	c.Must(errors.Join(programErr, unitErr))
	c.Each(c.Shops, func(n *Node) error {
		token, err := c.JoinToken(n)
		if err := errors.Join(err, n.WriteFile("root/metarelay-edge-linux-arm64", program, 0o644), n.WriteFile("root/"+EdgeUnit+".service", unit, 0o644)); err != nil {
			return err
		}
		_, err = n.Shell(c.T.Context(), strings.NewReplacer("TOKEN", token, "shop-1", n.Name).Replace(steps))
		return err
	})
	for _, n := range c.Shops {
		c.AwaitLink(n, true)
	}
}

// documentedSteps returns the shell block of a page that has some text.
func documentedSteps(page, text string) (string, error) {
	markdown, err := os.ReadFile(filepath.Join(tools.Root(), page))
	if err != nil {
		return "", err
	}
	for _, rest := range strings.Split(string(markdown), "```sh\n")[1:] {
		if block, _, _ := strings.Cut(rest, "```"); strings.Contains(block, text) {
			return block, nil
		}
	}
	return "", fmt.Errorf("no shell block of %s has %q", page, text)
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
