//go:build linux

package realnode

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const (
	// Patience is how long a test waits for nodes. A kubelet that fails at something may leave it for two minutes.
	Patience = 3 * time.Minute
	// gracePeriod is how long a node may be silent until it is unreachable.
	gracePeriod = 30 * time.Second
	// Toleration is how long the pods of an unreachable node stay, by default.
	Toleration = 15 * time.Second
	// SiteLabel has the name of a Node's site, which is the Node's own.
	SiteLabel = "example.com/site"
)

// Cluster is set up as by kubeadm, but that its control plane runs in the sandbox itself and not in pods.
type Cluster struct {
	*site.Site
	// Remote is the apiserver as an administrator at a node reaches it.
	Remote api.Client
	// CloudNode is beside the control plane: the apiserver reaches its kubelet.
	CloudNode *Node
	// Shops are the sites, each one node behind NAT. Their kubelets begin by calling the apiserver itself.
	Shops []*Node
	// Spares are machines behind NAT that run containerd, and have joined nothing.
	Spares []*Node
}

// Options say what a cluster has beyond the cloud's node.
type Options struct {
	// Shops and Spares are the names of the machines behind NAT.
	Shops, Spares  []string
	APIServerFlags []string
	// Images are for every node, beside the usual ones.
	Images []ProgramImage
	// Metered makes Node.IPBytes count the headers of large transfers too, which slows those down.
	Metered bool
}

// StartCluster starts the sandbox's one cluster, and waits until its nodes are ready.
func (s *Sandbox) StartCluster(options Options) *Cluster {
	t := s.t
	t.Helper()
	programs, err := findPrograms(t.Context(), t.Logf)
	must(t, err)
	router := startRouter(t, programs, options.Metered)
	c := startControlPlane(t, options.APIServerFlags)
	version, err := exec.CommandContext(t.Context(), programs.Kubeadm, "version", "--output=short").Output()
	must(t, err)
	settings := kubeadmSettings{
		Token: strings.ToLower(rand.Text()[:6] + "." + rand.Text()[:16]), Version: strings.TrimSpace(string(version)),
		Endpoint: strings.TrimPrefix(c.Remote.URL, "https://"), Registry: registry,
	}
	images := t.TempDir()
	must(t, writeImages(t.Context(), images, programs, c.Binaries, settings.Version, options.Images))
	add := func(name string, p port) *Node {
		n, err := newNode(name, p, router, bootPlan{Disk: filepath.Join(c.Dir, name), Images: images, Programs: programs, Cgroups: s.cgroups.child(name)})
		must(t, err)
		t.Cleanup(func() { c.retire(n) })
		must(t, n.Boot(t.Context()))
		return n
	}
	c.CloudNode = add("cloud", cloudPort)
	var remote []*Node
	for i, name := range slices.Concat(options.Shops, options.Spares) {
		remote = append(remote, add(name, port{number: cloudPort.number + 1 + byte(i), behindNAT: true}))
	}
	c.Shops, c.Spares = slices.Clip(remote[:len(options.Shops)]), remote[len(options.Shops):]
	c.joinNodes(settings)
	return c
}

func startRouter(t *testing.T, p programs, metered bool) router {
	network, err := currentNetwork()
	must(t, err)
	r, err := newRouter(metered)
	must(t, err)
	must(t, r.attach(network, controlPlanePort))
	rules, err := Render(templates, "manifests/router.nft", network.Address)
	must(t, err)
	_, err = r.nft(t.Context(), p.Nftables, rules)
	must(t, err)
	return r
}

func startControlPlane(t *testing.T, apiserverFlags []string) *Cluster {
	binaries, err := relay.Build(t.Context(), t.TempDir())
	must(t, err)
	address := controlPlanePort.machine()
	plane, err := controlplane.StartWith(t.Context(), t.TempDir(), t.Logf, controlplane.Options{Address: address, APIServerFlags: append([]string{
		fmt.Sprint("--default-unreachable-toleration-seconds=", Toleration.Seconds()), fmt.Sprint("--default-not-ready-toleration-seconds=", Toleration.Seconds()),
	}, apiserverFlags...)})
	must(t, err)
	t.Cleanup(plane.Stop)
	manager, err := plane.AllControllers(t.Context())
	must(t, err)
	manager.Args = append(manager.Args, "--node-monitor-grace-period="+gracePeriod.String(), "--node-monitor-period=2s", "--node-eviction-rate=10")
	scheduler, err := plane.Scheduler(t.Context())
	must(t, err)
	for _, p := range []*process.Process{manager, scheduler} {
		must(t, p.Launch())
		t.Cleanup(p.Kill)
	}
	_, port, err := net.SplitHostPort(strings.TrimPrefix(plane.Admin.URL, "https://"))
	must(t, err)
	c := &Cluster{Site: site.New(t, plane, binaries), Remote: api.New("https://"+net.JoinHostPort(address.String(), port), plane.Admin.Token)}
	// This makes the system namespace the one of the docs.
	c.Namespace = "metarelay"
	c.Create("/api/v1/namespaces", `{"metadata":{"name":%q}}`, c.Namespace)
	_, err = c.Kubectl("", "config", "set-context", "--current", "--namespace="+c.Namespace)
	must(t, err)
	return c
}

// For returns the same cluster for a subtest, whose failures and cleanups are then its own.
func (c *Cluster) For(t testing.TB) *Cluster {
	sub := *c
	sub.Site = c.Site.For(t)
	return &sub
}

// Await waits until check returns nil, for as long as nodes may need.
func (c *Cluster) Await(what string, check func() error) {
	c.T.Helper()
	deadline := time.Now().Add(Patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			c.T.Fatalf("waited in vain for %s: %v", what, err)
		}
		time.Sleep(250 * time.Millisecond)
	}
}

// Each does the same for several nodes at once.
func (c *Cluster) Each(nodes []*Node, do func(*Node) error) {
	c.T.Helper()
	var all errgroup.Group
	for _, n := range nodes {
		all.Go(func() error { return do(n) })
	}
	c.Must(all.Wait())
}

// Shell runs a script as root on a node. It must succeed.
func (c *Cluster) Shell(n *Node, script string) string {
	c.T.Helper()
	output, err := n.Shell(c.T.Context(), script)
	c.Must(err)
	return output
}

// Kubectl runs kubectl as an administrator, in the test's namespace unless a flag or the input names another.
func (c *Cluster) Kubectl(input string, args ...string) (string, error) {
	path, err := tools.Find(c.T.Context(), "kubectl", c.T.Logf)
	if err != nil {
		return "", err
	}
	var complaints strings.Builder
	cmd := exec.CommandContext(c.T.Context(), path, append([]string{"--kubeconfig=" + c.Plane.Kubeconfig, "--cache-dir=" + filepath.Join(c.Dir, "kubectl")}, args...)...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(input), &complaints
	output, err := cmd.Output()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, &complaints)
	}
	return string(output), err
}

// Apply applies YAML documents.
func (c *Cluster) Apply(manifest string) {
	c.T.Helper()
	_, err := c.Kubectl(manifest, "apply", "--validate=false", "--filename=-")
	c.Must(err)
}

// StartDNS runs one CoreDNS in each shop, behind the Service kube-dns.
func (c *Cluster) StartDNS() {
	c.T.Helper()
	settings := struct {
		Image string
		Nodes []string
	}{Image: dnsImage}
	for _, n := range c.Shops {
		settings.Nodes = append(settings.Nodes, n.Name)
	}
	manifest, err := Render(templates, "manifests/dns.yaml", settings)
	c.Must(err)
	c.Apply(manifest)
}

// StartPod runs a shell script in Image on a node, with its standard input open, and waits until it runs.
func (c *Cluster) StartPod(n *Node, name, script string) {
	c.T.Helper()
	c.Create(c.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"dnsPolicy":"Default",
		"containers":[{"name":"main","image":%q,"command":["sh","-c",%q],"stdin":true}]}}`, name, n.Name, Image, script)
	c.Await("the pod "+name+" to run", func() error {
		status := c.Get(c.Cluster, c.Path("pods/"+name)).Get("status")
		return site.Expect(status.Get("containerStatuses.0.ready").Bool(), "its status is %s", status)
	})
}

// logsVariable names a directory that gets the logs of each node, which are otherwise removed with its disk.
const logsVariable = "METARELAY_NODE_LOGS"

// retire switches a node off at the end of the test, and fails the test if its edge has crashed.
func (c *Cluster) retire(n *Node) {
	n.systemd.Kill()
	edgeLog := n.Log(EdgeUnit)
	for _, sign := range []string{"panic", "fatal error:"} {
		if at := strings.Index(edgeLog, sign); at >= 0 {
			c.T.Errorf("the edge on %s: %.6000s", n.Name, edgeLog[at:])
		}
	}
	if dir := os.Getenv(logsVariable); dir != "" {
		to := filepath.Join(dir, c.T.Name(), n.Name)
		c.Must(errors.Join(os.RemoveAll(to), os.CopyFS(to, os.DirFS(n.Path("var/log")))))
	} else if c.T.Failed() {
		for _, unit := range []string{"systemd", "kubelet", "edgecore", EdgeUnit} {
			c.T.Logf("%s on %s ends:\n%s", unit, n.Name, (&process.Process{Log: n.logFile(unit)}).Tail(20))
		}
	}
}
