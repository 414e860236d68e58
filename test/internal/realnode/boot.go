//go:build linux

package realnode

import (
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/sys/unix"
)

const (
	bootVariable = "METARELAY_NODE"
	// nodeRoot is where a node has its programs and files. Those in machine/ name it too.
	nodeRoot = "/run/node"
)

// kubeletSysctls are the machine-wide values that a kubelet insists on.
var kubeletSysctls = map[string]string{
	"vm/overcommit_memory": "1", "vm/panic_on_oom": "0", "kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

// bootPlan is what a node's first process needs to turn its new namespaces into a machine.
type bootPlan struct {
	Name string
	// Disk has the directories files, lib and log.
	Disk     string
	Programs programs
	// Cgroups must not exist yet.
	Cgroups      cgroups
	KubeletFlags []string
}

func init() {
	var plan bootPlan
	if receive(bootVariable, &plan) {
		log.Fatal("The node cannot boot: ", plan.boot())
	}
}

// boot returns only on a failure.
func (p bootPlan) boot() error {
	// A cgroup namespace is one thread's, until that thread replaces the program.
	runtime.LockOSThread()
	for _, step := range []func() error{mountProc, p.enterCgroups, p.mountFileSystems, shieldSysctls} {
		if err := step(); err != nil {
			return err
		}
	}
	// The kubelet's mounts must reach the containers. Their peers are all in this namespace, since it began private.
	if err := errors.Join(mount("", "/", "", unix.MS_SHARED|unix.MS_REC), unix.Sethostname([]byte(p.Name))); err != nil {
		return err
	}
	env := []string{fmt.Sprintf("PATH=%[1]s/debian/usr/bin:%[1]s/debian/usr/sbin:/usr/sbin:/usr/bin:/sbin:/bin", nodeRoot), "TMPDIR=/run"}
	return unix.Exec(nodeRoot+"/busybox", append([]string{"sh", nodeRoot + "/files/boot.sh"}, p.KubeletFlags...), env)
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
	// With v2, a cgroup that has processes gives its children no controllers.
	system := p.Cgroups.child("system")
	if err := system.create(); err != nil {
		return err
	}
	if err := system.join(); err != nil {
		return err
	}
	return p.Cgroups.delegate()
}

func (p bootPlan) mountFileSystems() error {
	binds := []bind{
		{from: filepath.Join(p.Disk, "lib"), to: "/var/lib"}, {from: filepath.Join(p.Disk, "log"), to: "/var/log"},
		{from: filepath.Join(p.Disk, "files"), to: nodeRoot + "/files"}, {from: p.Programs.Debian, to: nodeRoot + "/debian"},
		{from: p.Programs.Kubelet, to: nodeRoot + "/kubelet"}, {from: p.Programs.Busybox, to: nodeRoot + "/busybox"},
		// containerd takes any JSON file beside this one for a network's.
		{from: filepath.Join(p.Disk, "files", "pods.conflist"), to: nodeRoot + "/cni/pods.conflist"},
	}
	for _, c := range p.Cgroups {
		binds = append(binds, bind{from: c.Dir, to: c.MountPoint})
	}
	// The mounts below may hide the sources.
	for i := range binds {
		if err := binds[i].open(); err != nil {
			return err
		}
	}
	// A sysfs shows the devices of the network that it was mounted in.
	if err := errors.Join(unix.Unmount("/sys", unix.MNT_DETACH), mount("sysfs", "/sys", "sysfs", unix.MS_RDONLY), mount("tmpfs", "/run", "tmpfs", 0)); err != nil {
		return err
	}
	if !p.Cgroups[0].v2() {
		if err := mount("tmpfs", cgroupRoot, "tmpfs", 0); err != nil {
			return err
		}
	}
	for _, b := range binds {
		if err := b.attach(); err != nil {
			return err
		}
	}
	return nil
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
		standIn := filepath.Join(nodeRoot, filepath.Base(name))
		if err := errors.Join(os.WriteFile(standIn, []byte(value+"\n"), 0o600), mount(standIn, "/proc/sys/"+name, "", unix.MS_BIND)); err != nil {
			return err
		}
	}
	return nil
}
