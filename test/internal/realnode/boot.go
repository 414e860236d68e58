//go:build linux

package realnode

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	bootVariable = "METARELAY_NODE"
	nodePath     = "PATH=/usr/local/bin:/usr/sbin:/usr/bin"
)

// kubeletSysctls are the machine-wide values that a kubelet insists on.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

// bootPlan is what a node's first process needs to turn its new namespaces into a machine.
type bootPlan struct {
	// Disk becomes the root. Nothing else of the host's can be written.
	Disk     string
	Images   string
	Programs programs
	// Cgroups must not exist yet.
	Cgroups cgroups
}

func init() {
	var plan bootPlan
	if receive(bootVariable, &plan) {
		log.Fatal("The node cannot boot: ", plan.boot())
	}
}

// boot becomes systemd, and returns only on a failure.
func (p bootPlan) boot() error {
	// A cgroup namespace is one thread's, until that thread replaces the program.
	runtime.LockOSThread()
	unix.Umask(0o022)
	for _, step := range []func() error{p.enterCgroups, p.mountFileSystems, p.changeRoot, shieldSysctls, openConsole} {
		if err := step(); err != nil {
			return err
		}
	}
	// The kubelet's mounts must reach the containers. Their peers are all in this namespace, since it began private.
	if err := mount("", "/", "", unix.MS_SHARED|unix.MS_REC); err != nil {
		return err
	}
	// In a container, systemd leaves the clock, the modules and the kernel's log alone.
	return unix.Exec("/usr/lib/systemd/systemd",
		[]string{"systemd", "--unit=multi-user.target", "--log-target=console", "--log-color=no", "--log-time", "--show-status=no"},
		[]string{"container=metarelay", nodePath})
}

// enterCgroups makes the node's cgroups the top of all that it sees.
func (p bootPlan) enterCgroups() error {
	if err := p.Cgroups.create(); err != nil {
		return err
	}
	if err := p.Cgroups.join(); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	// With v2, a cgroup that has processes gives its children no controllers. systemd takes this name for its own.
	first := p.Cgroups.child("init.scope")
	if err := first.create(); err != nil {
		return err
	}
	if err := first.join(); err != nil {
		return err
	}
	return p.Cgroups.delegate()
}

func (p bootPlan) mountFileSystems() error {
	const (
		readOnly = unix.MS_RDONLY
		memory   = "tmpfs"
	)
	table := []fileSystem{
		{from: p.Disk, to: "/"},
		{from: filepath.Join(p.Programs.Debian, "usr"), to: "/usr", flags: readOnly},
		{from: filepath.Join(p.Disk, "local"), to: "/usr/local"},
		{from: p.Programs.Kubelet, to: "/usr/local/bin/kubelet", flags: readOnly},
		{from: p.Programs.Kubeadm, to: "/usr/local/bin/kubeadm", flags: readOnly},
		{from: p.Images, to: "/opt/images", flags: readOnly},
		// Debian's own units would set up a whole machine.
		{kind: memory, to: "/usr/lib/systemd/system"},
		{kind: memory, to: "/usr/lib/systemd/system-generators"},
		{kind: memory, to: "/run", options: "mode=755"},
		{kind: memory, to: "/tmp"},
		{kind: memory, to: "/dev", options: "mode=755"},
		{kind: "devpts", to: "/dev/pts", options: "ptmxmode=666"},
		{kind: "proc", to: "/proc"},
		// A sysfs shows the devices of the network that it was mounted in.
		{kind: "sysfs", to: "/sys", flags: readOnly},
	}
	for _, device := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		table = append(table, fileSystem{from: "/dev/" + device, to: "/dev/" + device})
	}
	if !p.Cgroups[0].v2() {
		table = append(table, fileSystem{kind: memory, to: cgroupRoot, options: "mode=755"})
	}
	for _, c := range p.Cgroups {
		table = append(table, fileSystem{from: c.Dir, to: c.MountPoint})
	}
	for _, f := range table {
		if err := f.mountUnder(p.Disk); err != nil {
			return err
		}
	}
	return nil
}

func (p bootPlan) changeRoot() error {
	if err := os.Chdir(p.Disk); err != nil {
		return err
	}
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	if err := unix.Unmount(".", unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("umount", err)
	}
	// The kubelet insists on a kernel log, and the host's is not the node's.
	return errors.Join(os.Chdir("/"), os.Symlink("null", "/dev/kmsg"), os.Symlink("pts/ptmx", "/dev/ptmx"))
}

// shieldSysctls leaves only the network's own sysctls writable, and shows the kubelet the values that it wants.
func shieldSysctls() error {
	if err := errors.Join(
		mount("/proc/sys/net", "/proc/sys/net", "", unix.MS_BIND),
		mount("/proc/sys", "/proc/sys", "", unix.MS_BIND|unix.MS_REC),
		mount("", "/proc/sys", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY),
	); err != nil {
		return err
	}
	for name, value := range kubeletSysctls {
		standIn := filepath.Join("/run", filepath.Base(name))
		if err := errors.Join(os.WriteFile(standIn, []byte(value+"\n"), 0o600), mount(standIn, "/proc/sys/"+name, "", unix.MS_BIND)); err != nil {
			return err
		}
	}
	return nil
}

// openConsole gives systemd a terminal for its log, which is copied to this process's output.
func openConsole() error {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	if err := unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0); err != nil {
		return fmt.Errorf("unlocking the console: %w", err)
	}
	// The first terminal of a new devpts.
	const first = "/dev/pts/0"
	terminal, err := os.OpenFile(first, os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	// The copy would end whenever nobody had the terminal open.
	copier := exec.CommandContext(context.Background(), "/usr/bin/cat")
	copier.Stdin, copier.Stdout, copier.ExtraFiles = master, os.Stdout, []*os.File{terminal}
	return errors.Join(copier.Start(), os.Symlink(first, "/dev/console"))
}
