//go:build linux && node

package realnode

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestHostIsLeftAsItWasWhenATestDiesWithAPodRunning(t *testing.T) {
	const died = 42
	err := try(t, func(s *Sandbox) {
		c := s.StartCluster(Options{})
		c.StartPod(c.CloudNode, "sleeper", "sleep 3600")
		// No cleanup runs.
		syscall.Exit(died)
	})
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != died {
		t.Errorf("the sandbox did not get as far as its death: %v", err)
	}
}

// The sandbox stands in for the host, so that the changes stay in it.
func TestSurveyNoticesEachKindOfChange(t *testing.T) {
	Run(t, func(s *Sandbox) {
		network, err := currentNetwork()
		must(t, err)
		router, err := newRouter(false)
		must(t, err)
		left, mounted := s.cgroups.child(newCgroupName()), filepath.Join(os.TempDir(), "mounted")
		before, err := surveyHost(left)
		must(t, err)
		must(t, errors.Join(
			router.attach(network, controlPlanePort), left.create(), os.Mkdir(mounted, 0o700), mount("tmpfs", mounted, "tmpfs", 0),
			os.WriteFile("/proc/sys/net/ipv4/ip_default_ttl", []byte("17"), 0o600),
		))
		after, err := surveyHost(left)
		must(t, err)
		changes := strings.Join(after.changesSince(before), "\n")
		for _, want := range []string{
			"new: device uplink", "new: address " + network.Address.String(), "new: route 0.0.0.0/0", mounted, "new: cgroup " + left[0].Dir, "ip_default_ttl from",
		} {
			if !strings.Contains(changes, want) {
				t.Errorf("%q is not among the changes:\n%s", want, changes)
			}
		}
	})
}

func TestRouterHasNoWayOut(t *testing.T) {
	Run(t, func(*Sandbox) {
		network, err := currentNetwork()
		must(t, err)
		router, err := newRouter(false)
		must(t, err)
		must(t, router.attach(network, controlPlanePort))
		if routes, err := router.links.RouteGet(net.IPv4(203, 0, 113, 1)); !errors.Is(err, syscall.ENETUNREACH) {
			t.Errorf("the router has the routes %v, %v", routes, err)
		}
	})
}
