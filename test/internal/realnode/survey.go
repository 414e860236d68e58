//go:build linux

package realnode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
)

// survey is what a test must leave as it was.
type survey struct {
	// things are the devices, addresses, routes, mounts and cgroups that there are.
	things  map[string]bool
	sysctls map[string]string
}

// selfChanging are the sysctls that can be set, but that the kernel changes too.
var selfChanging = []string{"/proc/sys/kernel/ns_last_pid", "/proc/sys/kernel/perf_event_max_sample_rate"}

// surveyHost leaves out the cgroups of sandboxes other than one's own, which may run at the same time.
func surveyHost(own cgroups) (survey, error) {
	s := survey{map[string]bool{}, map[string]string{}}
	return s, errors.Join(s.addNetwork(), s.addMounts(), s.addCgroups(own), s.addSysctls())
}

func (s survey) addNetwork() error {
	devices, devicesErr := netlink.LinkList()
	for _, device := range devices {
		s.things["device "+device.Attrs().Name] = true
	}
	addresses, addressesErr := netlink.AddrList(nil, netlink.FAMILY_ALL)
	for _, address := range addresses {
		s.things["address "+address.String()] = true
	}
	routes, routesErr := netlink.RouteList(nil, netlink.FAMILY_ALL)
	for _, route := range routes {
		s.things[fmt.Sprintf("route %v via %v", route.Dst, route.Gw)] = true
	}
	return errors.Join(devicesErr, addressesErr, routesErr)
}

func (s survey) addMounts() error {
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	for mount := range strings.Lines(string(mounts)) {
		s.things["mount "+strings.TrimSpace(mount)] = true
	}
	return err
}

// addCgroups looks beside the sandbox's, and at the top, where a kubelet that got out would put its pods.
func (s survey) addCgroups(own cgroups) error {
	for _, c := range own {
		for _, place := range []cgroup{c.parent(), {c.MountPoint, c.MountPoint}} {
			entries, err := os.ReadDir(place.Dir)
			if err != nil {
				return err
			}
			for _, entry := range entries {
				dir := filepath.Join(place.Dir, entry.Name())
				if entry.IsDir() && (dir == c.Dir || !strings.HasPrefix(entry.Name(), cgroupPrefix)) {
					s.things["cgroup "+dir] = true
				}
			}
			if controllers, err := place.read("cgroup.subtree_control"); err == nil {
				s.things[fmt.Sprintf("cgroup %s delegating %q", place.Dir, controllers)] = true
			}
		}
	}
	return nil
}

func (s survey) addSysctls() error {
	return filepath.Walk("/proc/sys", func(path string, info fs.FileInfo, err error) error {
		const ownerReadsAndWrites = 0o600
		if err != nil || info.IsDir() || info.Mode()&ownerReadsAndWrites != ownerReadsAndWrites || slices.Contains(selfChanging, path) {
			return err
		}
		// Some cannot be read while they are unset.
		value, _ := os.ReadFile(path)
		s.sysctls[path] = strings.TrimSpace(string(value))
		return nil
	})
}

// changesSince lets new sysctls pass: they come with the modules that the kernel loads on demand.
func (s survey) changesSince(before survey) (changes []string) {
	for thing := range s.things {
		if !before.things[thing] {
			changes = append(changes, "new: "+thing)
		}
	}
	for thing := range before.things {
		if !s.things[thing] {
			changes = append(changes, "gone: "+thing)
		}
	}
	for path, was := range before.sysctls {
		if is := s.sysctls[path]; is != was {
			changes = append(changes, fmt.Sprintf("changed: %s from %q to %q", path, was, is))
		}
	}
	slices.Sort(changes)
	return changes
}
