//go:build linux

package realnode

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"text/template"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

//go:embed machine
var machineFiles embed.FS

// Node is a machine with a kubelet, alone in a site's network.
type Node struct {
	*Network
	Name string
	// Machine is the node's first process. Killing it ends every other, and the disk stays.
	Machine *process.Process
	disk    string
}

// settings fill the templates in machine/.
type settings struct{ Image, Server, PodSubnet string }

// StartNode adds a site with one node, whose kubelet calls the apiserver itself, and waits until the node is ready.
func (c *Cluster) StartNode(name string) *Node {
	c.T.Helper()
	c.nodes++
	network, err := newNetwork()
	c.Must(err)
	c.Must(c.router.attach(network, c.nodes))
	programs, err := findPrograms(c.T.Context(), c.T.Logf)
	c.Must(err)
	n := &Node{Network: network, Name: name, disk: filepath.Join(c.Dir, name+"-disk")}
	c.Must(n.format(c.T.Context(), programs, settings{Image, c.Remote.URL, fmt.Sprintf("10.244.%d.0/24", c.nodes)}))
	c.Must(c.giveCredentials(n))
	plan := bootPlan{Name: name, Disk: n.disk, Programs: programs, Cgroups: c.cgroups.child(name), KubeletFlags: []string{"--node-ip=" + n.Address.String()}}
	n.Machine = &process.Process{
		Path: self, Env: []string{send(bootVariable, plan)}, Log: n.log("boot"), Spawn: n.spawnMachine,
		Ready: func(ctx context.Context) error {
			node := c.Cluster.Get(ctx, "/api/v1/nodes/"+name)
			ready := node.Get(`status.conditions.#(type=="Ready")`)
			return errors.Join(node.Err(), site.Expect(ready.Get("status").Str == "True", "its condition is %s", ready))
		},
	}
	c.T.Cleanup(func() {
		n.Machine.Kill()
		if c.T.Failed() {
			for _, program := range []string{"boot", "containerd", "kubelet"} {
				c.T.Logf("%s on %s ends:\n%s", program, name, (&process.Process{Log: n.log(program)}).Tail(25))
			}
		}
	})
	c.Start(n.Machine)
	return n
}

func (n *Node) log(program string) string { return filepath.Join(n.disk, "log", program+".log") }
func (n *Node) file(name string) string   { return filepath.Join(n.disk, "files", name) }

func (n *Node) spawnMachine(cmd *exec.Cmd) error {
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	return n.Spawn(cmd)
}

// format makes the node's disk.
func (n *Node) format(ctx context.Context, programs programs, values settings) error {
	for _, dir := range []string{"files", "lib", "log"} {
		if err := os.MkdirAll(filepath.Join(n.disk, dir), 0o750); err != nil {
			return err
		}
	}
	templates, err := template.ParseFS(machineFiles, "machine/*")
	if err != nil {
		return err
	}
	for _, t := range templates.Templates() {
		var text bytes.Buffer
		if err := errors.Join(t.Execute(&text, values), os.WriteFile(n.file(t.Name()), text.Bytes(), 0o600)); err != nil {
			return err
		}
	}
	image, err := busyboxImage(ctx, programs.Busybox)
	if err != nil {
		return err
	}
	return os.WriteFile(n.file("busybox.tar"), image, 0o600)
}

func (c *Cluster) giveCredentials(n *Node) error {
	certFile, keyFile, err := c.Plane.ClientCertificate("kubelet-"+n.Name, "system:node:"+n.Name, "system:nodes")
	if err != nil {
		return err
	}
	return errors.Join(os.Link(c.Plane.CAFile, n.file("ca.crt")), os.Link(certFile, n.file("kubelet.crt")), os.Link(keyFile, n.file("kubelet.key")))
}

// StartPod runs a shell script in Image on a node, with its standard input open, and waits until it runs.
func (c *Cluster) StartPod(n *Node, name, script string) {
	c.T.Helper()
	c.Create(c.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"dnsPolicy":"Default",
		"containers":[{"name":"main","image":%q,"command":["sh","-c",%q],"stdin":true}]}}`, name, n.Name, Image, script)
	c.Eventually("the pod "+name+" to run", func() error {
		status := c.Get(c.Cluster, c.Path("pods/"+name)).Get("status")
		return site.Expect(status.Get("containerStatuses.0.ready").Bool(), "its status is %s", status)
	})
}
