//go:build linux && node

// Package kubelet tests the real edge and cloud against a real control plane, with the test in the kubelet's place.
// So it can say and ask what a real one does only by chance. It runs in a network of its own, which needs root.
package kubelet

import (
	"context"
	"errors"
	"log"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const (
	insideVariable = "METARELAY_OWN_NETWORK"
	linkLocal      = "169.254.20.51"
	controllers    = "endpoints-controller,endpointslice-controller,certificatesigningrequest-signing-controller," +
		"certificatesigningrequest-approving-controller,root-ca-certificate-publisher-controller"
)

var (
	plane    *controlplane.Plane
	binaries relay.Binaries
)

func TestMain(m *testing.M) {
	code, err := run(m)
	if err != nil {
		log.Fatal("The tests of the kubelet's side cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	ctx := context.Background()
	dir, err := os.MkdirTemp("", "metarelay-kubelet-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if binaries, err = relay.Build(ctx, dir); err != nil {
		return 0, err
	}
	if os.Getenv(insideVariable) == "" {
		return runInOwnNetwork(ctx)
	}
	if err := netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}); err != nil {
		return 0, err
	}
	if plane, err = controlplane.Start(ctx, dir, log.Printf, "--enable-admission-plugins=NodeRestriction"); err != nil {
		return 0, err
	}
	defer plane.Stop()
	manager, err := plane.ControllerManager(ctx, dir, plane.Admin, controllers)
	if err != nil {
		return 0, err
	}
	manager.Args = append(manager.Args, "--root-ca-file="+plane.CAFile)
	if err := manager.Launch(); err != nil {
		return 0, err
	}
	defer manager.Kill()
	return m.Run(), nil
}

func runInOwnNetwork(ctx context.Context) (int, error) {
	if os.Geteuid() != 0 {
		return 0, errors.New("they need root, for a network in which the edge may add its address")
	}
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager"} {
		if _, err := tools.Find(ctx, name, log.Printf); err != nil {
			return 0, err
		}
	}
	cmd := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), insideVariable+"=1", "METARELAY_CLOUD="+binaries.Cloud, "METARELAY_EDGE="+binaries.Edge, "NO_PROXY=*", "no_proxy=*")
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	// The child dies with the thread that started it.
	runtime.LockOSThread()
	err := cmd.Run()
	if exit, failed := errors.AsType[*exec.ExitError](err); failed {
		return exit.ExitCode(), nil
	}
	return 0, err
}
