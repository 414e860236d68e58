//go:build linux

package realnode

import (
	"slices"
	"testing"
)

// No one host has all of these.
func TestOwnCgroupsAreFoundOnEachKindOfHost(t *testing.T) {
	for name, host := range map[string]struct {
		mounts, memberships string
		want                cgroups
	}{
		"v2": {
			"25 1 0:22 / /sys rw - sysfs sysfs rw\n35 25 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate\n",
			"0::/user.slice/session-1.scope\n",
			cgroups{{"/sys/fs/cgroup", "/sys/fs/cgroup/user.slice/session-1.scope"}},
		},
		"v1 with joint controllers and a unified hierarchy": {
			"30 25 0:26 / /sys/fs/cgroup ro - tmpfs tmpfs ro\n31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n" +
				"32 30 0:28 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n33 30 0:29 / /sys/fs/cgroup/systemd rw - cgroup cgroup rw,xattr,name=systemd\n",
			"2:cpu,cpuacct:/\n1:name=systemd:/a\n0::/b\n",
			cgroups{{"/sys/fs/cgroup/unified", "/sys/fs/cgroup/unified/b"}, {"/sys/fs/cgroup/cpu,cpuacct", "/sys/fs/cgroup/cpu,cpuacct"}, {"/sys/fs/cgroup/systemd", "/sys/fs/cgroup/systemd/a"}},
		},
		"v1 in a container": {
			"32 30 0:28 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n", "4:memory:/box/job\n",
			cgroups{{"/sys/fs/cgroup/memory", "/sys/fs/cgroup/memory/job"}},
		},
	} {
		if got := parseCgroups(host.mounts, host.memberships); !slices.Equal(got, host.want) {
			t.Errorf("%s: got %v, want %v", name, got, host.want)
		}
	}
}
