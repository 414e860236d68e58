//go:build linux

package realnode

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// Node is a machine, alone in its network.
type Node struct {
	// Network is a new one after each boot.
	*Network
	Name string

	port   port
	router router
	plan   bootPlan
	// systemd is the first process. Killing it ends every other, and the disk stays.
	systemd *process.Process
}

// machineSettings fill the templates in machine/.
type machineSettings struct {
	Name, MachineID, Image, PodSubnet, CloudName string
	Address, CloudAddress                        net.IP
}

// newNode makes a machine's disk, and leaves the power off.
func newNode(name string, p port, r router, plan bootPlan) (*Node, error) {
	n := &Node{Name: name, port: p, router: r, plan: plan}
	n.systemd = &process.Process{
		Path: self, Env: []string{send(bootVariable, plan)}, Log: n.logFile("systemd"), Spawn: n.spawnMachine,
		Ready: func(context.Context) error {
			_, err := os.Stat(fmt.Sprintf("/proc/%d/root/run/systemd/private", n.systemd.PID()))
			return errors.Join(err, n.expectOwnRoot())
		},
	}
	return n, n.format()
}

// expectOwnRoot tells the node's systemd from the host's, whose files the first process sees at first.
func (n *Node) expectOwnRoot() error {
	root, rootErr := os.Stat(fmt.Sprintf("/proc/%d/root/", n.systemd.PID()))
	disk, diskErr := os.Stat(n.plan.Disk)
	if rootErr != nil || diskErr != nil || !os.SameFile(root, disk) {
		return errors.Join(errors.New("the node's disk is not its root"), rootErr, diskErr)
	}
	return nil
}

func (n *Node) format() error {
	err := tools.MergeUsr(n.plan.Disk)
	for _, dir := range []string{"local/bin", "root", "var/lib", "var/log", "var/tmp", "etc/kubernetes/manifests"} {
		err = errors.Join(err, os.MkdirAll(n.Path(dir), 0o755))
	}
	if err := errors.Join(err, os.Symlink("../run", n.Path("var/run"))); err != nil {
		return err
	}
	id := make([]byte, 16)
	rand.Read(id)
	settings := machineSettings{
		Name: n.Name, MachineID: fmt.Sprintf("%x", id), Image: Image, PodSubnet: fmt.Sprintf("10.244.%d.0/24", n.port.number),
		CloudName: CloudName, Address: n.port.machine(), CloudAddress: CloudAddress,
	}
	return fs.WalkDir(templates, "machine", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		text, err := Render(templates, name, settings)
		return errors.Join(err, n.WriteFile(strings.TrimPrefix(name, "machine"), []byte(text), 0o644))
	})
}

// Path returns where a file of the node's disk is for the test. What is under /run and /usr is not on the disk.
func (n *Node) Path(file string) string { return filepath.Join(n.plan.Disk, file) }

// WriteFile writes a file to the node's disk, and its directories.
func (n *Node) WriteFile(file string, content []byte, mode fs.FileMode) error {
	return errors.Join(os.MkdirAll(filepath.Dir(n.Path(file)), 0o755), os.WriteFile(n.Path(file), content, mode))
}

func (n *Node) logFile(unit string) string { return n.Path("var/log/" + unit + ".log") }

// Log returns all that a service has written, in every boot.
func (n *Node) Log(unit string) string { return (&process.Process{Log: n.logFile(unit)}).Output() }

func (n *Node) spawnMachine(cmd *exec.Cmd) error {
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC
	cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
	return n.Spawn(cmd)
}

// Boot switches the power on, and returns once systemd runs.
func (n *Node) Boot(ctx context.Context) (err error) {
	if n.Network, err = newNetwork(); err != nil {
		return err
	}
	if err := n.router.attach(n.Network, n.port); err != nil {
		return err
	}
	return n.systemd.Start(ctx)
}

// CutPower ends every process at once, and leaves only the disk. No peer is told that a connection has ended.
func (n *Node) CutPower() error {
	if !n.systemd.Running() {
		return nil
	}
	err := n.router.detach(n.port)
	n.systemd.Kill()
	return errors.Join(err, n.close(), n.plan.Cgroups.remove())
}

// Shell runs a script as root on the node, and returns what it prints.
func (n *Node) Shell(ctx context.Context, script string) (string, error) {
	cmd := exec.CommandContext(ctx, "nsenter", "--target="+strconv.Itoa(n.systemd.PID()),
		"--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "/bin/sh", "-ec", "cd /root\n"+script)
	cmd.Env = []string{nodePath, "HOME=/root"}
	output, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s on %s: %w\n%s", script, n.Name, err, output)
	}
	return string(output), err
}

// Cut makes the router drop all that the node sends and is sent, silently.
func (n *Node) Cut(ctx context.Context) error { return n.filter(ctx, "add", "cut") }

// Mend undoes Cut.
func (n *Node) Mend(ctx context.Context) error { return n.filter(ctx, "delete", "cut") }

// Fence leaves the node its link to the cloud, but not to the apiserver.
func (n *Node) Fence(ctx context.Context) error { return n.filter(ctx, "add", "fenced") }

// Unfence undoes Fence.
func (n *Node) Unfence(ctx context.Context) error { return n.filter(ctx, "delete", "fenced") }

// filter adds the node's port to one of the router's sets, or deletes it. Either may be done twice.
func (n *Node) filter(ctx context.Context, verb, set string) error {
	element := fmt.Sprintf("element ip router %s { %q }", set, n.port.device())
	_, err := n.router.nft(ctx, n.plan.Programs.Nftables, fmt.Sprintf("add %s; %s %[1]s", element, verb))
	return err
}

// IPBytes counts what the node has sent and been sent, with the packets' headers.
func (n *Node) IPBytes(ctx context.Context) (bytes int64, err error) {
	listed, err := n.router.nft(ctx, n.plan.Programs.Nftables, "list set ip router used")
	if err != nil {
		return 0, err
	}
	_, counters, _ := strings.Cut(listed, strconv.Quote(n.port.device()))
	var packets int64
	_, err = fmt.Sscanf(counters, " counter packets %d bytes %d", &packets, &bytes)
	return bytes, err
}
