//go:build linux

package realnode

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	cgroupPrefix = "metarelay-"
)

// cgroup is a directory in one hierarchy.
type cgroup struct{ MountPoint, Dir string }

// cgroups has one for each of the host's hierarchies: many with cgroup v1, and one with v2.
type cgroups []cgroup

func newCgroupName() string { return cgroupPrefix + strings.ToLower(rand.Text()[:8]) }

// v2 is false for the unified hierarchy of a v1 host, whose controllers no kubelet uses.
func (c cgroup) v2() bool { return c.MountPoint == cgroupRoot }

// findCgroups returns those under which a sandbox's can be made. They are this process's own where possible, so that its limits hold.
func findCgroups() (found cgroups, err error) {
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return nil, err
	}
	memberships, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	found = parseCgroups(string(mounts), string(memberships))
	if len(found) == 0 {
		return nil, errors.New("no cgroups are mounted under " + cgroupRoot)
	}
	if found[0].v2() {
		found[0], err = found[0].nearestDelegating()
	}
	return found, err
}

func parseCgroups(mounts, memberships string) (found cgroups) {
	for mount := range strings.Lines(mounts) {
		before, after, _ := strings.Cut(mount, " - ")
		place, source := strings.Fields(before), strings.Fields(after)
		root, mountPoint, kind, options := place[3], place[4], source[0], strings.Split(source[len(source)-1], ",")
		if !strings.HasPrefix(mountPoint, cgroupRoot) {
			continue
		}
		for membership := range strings.Lines(memberships) {
			fields := strings.SplitN(strings.TrimSpace(membership), ":", 3)
			controller, _, _ := strings.Cut(fields[1], ",")
			if kind == "cgroup2" && controller == "" || kind == "cgroup" && slices.Contains(options, controller) {
				found = append(found, cgroup{mountPoint, filepath.Join(mountPoint, strings.TrimPrefix(fields[2], root))})
			}
		}
	}
	return found
}

// nearestDelegating goes up to a v2 cgroup whose children get the kubelet's controllers. One that has processes cannot give any.
func (c cgroup) nearestDelegating() (cgroup, error) {
	needed := []string{"cpu", "memory", "pids"}
	for ; strings.HasPrefix(c.Dir, c.MountPoint); c.Dir = filepath.Dir(c.Dir) {
		given, err := c.read("cgroup.subtree_control")
		if err != nil {
			return c, err
		}
		if !slices.ContainsFunc(needed, func(name string) bool { return !slices.Contains(strings.Fields(given), name) }) {
			return c, nil
		}
	}
	return c, fmt.Errorf("no cgroup above this process has %v in its cgroup.subtree_control", needed)
}

func (c cgroup) read(file string) (string, error) {
	text, err := os.ReadFile(filepath.Join(c.Dir, file))
	return string(text), err
}

func (c cgroup) write(file, text string) error {
	return os.WriteFile(filepath.Join(c.Dir, file), []byte(text), 0o600)
}

func (c cgroup) parent() cgroup { return cgroup{c.MountPoint, filepath.Dir(c.Dir)} }

func (all cgroups) child(name string) (children cgroups) {
	for _, c := range all {
		children = append(children, cgroup{c.MountPoint, filepath.Join(c.Dir, name)})
	}
	return children
}

// create makes cgroups that can take processes.
func (all cgroups) create() error {
	for _, c := range all {
		if err := os.Mkdir(c.Dir, 0o750); err != nil {
			return err
		}
		if err := c.inheritCPUs(); err != nil {
			return err
		}
	}
	return nil
}

// inheritCPUs fills a new v1 cpuset, which takes no process while it is empty.
func (c cgroup) inheritCPUs() error {
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		if _, err := c.read(file); c.v2() || errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		value, err := c.parent().read(file)
		if err != nil {
			return err
		}
		if err := c.write(file, value); err != nil {
			return err
		}
	}
	return nil
}

// delegate gives the controllers to the cgroups' children, which only v2 needs. The cgroups must have no processes.
func (all cgroups) delegate() error {
	c := all[0]
	if !c.v2() {
		return nil
	}
	controllers, err := c.read("cgroup.controllers")
	if err != nil {
		return err
	}
	return c.write("cgroup.subtree_control", "+"+strings.Join(strings.Fields(controllers), " +"))
}

// join moves this process.
func (all cgroups) join() error {
	for _, c := range all {
		if err := c.write("cgroup.procs", "0"); err != nil {
			return err
		}
	}
	return nil
}

// remove removes the cgroups with all below them. Their processes must have been killed.
func (all cgroups) remove() (err error) {
	deadline := time.Now().Add(cleanupTime / 2)
	for _, c := range all {
		failure := removeTree(c.Dir)
		// The kernel takes a moment to let go of the dead.
		for errors.Is(failure, syscall.EBUSY) && time.Now().Before(deadline) {
			time.Sleep(20 * time.Millisecond)
			failure = removeTree(c.Dir)
		}
		err = errors.Join(err, failure)
	}
	return err
}

func removeTree(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeTree(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
