//go:build linux

// Package realnode runs a cluster whose nodes boot systemd, join by kubeadm, and have a stock
// kubelet, containerd, kube-proxy and CoreDNS.
//
// A test is run again as the first process of a sandbox, which has a network, mounts and processes of its
// own. However that process ends, the kernel takes the rest away. Only the sandbox's cgroups outlive it,
// and the test outside removes them. The sandbox's network is the control plane's. It and each node's
// are joined by a router that has no way out.
package realnode

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const (
	// sandboxVariable has the cgroups of the sandbox that this process is in.
	sandboxVariable = "METARELAY_SANDBOX"
	// probeVariable has the path of the program for ProbeImage.
	probeVariable = "METARELAY_PROBE"
	// enteredFile shows that the sandbox found the test, since a run of no test passes too.
	enteredFile = "entered"
	// cleanupTime is how much sooner than the test its sandbox times out.
	cleanupTime = 30 * time.Second
)

// Run runs a test's body in a sandbox, and fails the test if the host is not left as it was.
// Whatever the test does before it calls Run is done twice.
func Run(t *testing.T, body func(*Sandbox)) {
	t.Helper()
	if err := try(t, body); err != nil {
		t.Errorf("the test in the sandbox failed: %v", err)
	}
}

// Sandbox is where a test's body runs.
type Sandbox struct {
	t       *testing.T
	cgroups cgroups
}

// try is Run, but returns the body's failure.
func try(t *testing.T, body func(*Sandbox)) error {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Fatal("a real node needs root, for its namespaces, mounts and cgroups")
	}
	var inside cgroups
	if receive(sandboxVariable, &inside) {
		must(t, errors.Join(mountProc(), os.WriteFile(filepath.Join(os.TempDir(), enteredFile), nil, 0o600)))
		body(&Sandbox{t, inside})
		return nil
	}
	installed := install(t)
	parents, err := findCgroups()
	must(t, err)
	own := parents.child(newCgroupName())
	before, err := surveyHost(own)
	must(t, err)
	// An interrupt must not end this process before it has removed the cgroups.
	ctx, stop := signal.NotifyContext(t.Context(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	outcome := errors.Join(own.create(), own.delegate())
	if outcome == nil {
		outcome = runAgain(ctx, t, own, installed)
	}
	if err := own.remove(); err != nil {
		t.Error(err)
	}
	after, err := surveyHost(own)
	must(t, err)
	if changes := after.changesSince(before); len(changes) > 0 {
		t.Errorf("the host is not as it was:\n%s", strings.Join(changes, "\n"))
	}
	return outcome
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// install fetches all that the sandbox could not, having no way out. It returns the variables that name what it built.
func install(t *testing.T) []string {
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl", "helm"} {
		_, err := tools.Find(t.Context(), name, t.Logf)
		must(t, err)
	}
	_, err := findPrograms(t.Context(), t.Logf)
	must(t, err)
	dir := t.TempDir()
	// An image has no C library, which the race detector needs.
	binaries, err := relay.BuildPlain(t.Context(), dir)
	must(t, err)
	probe := filepath.Join(dir, "probe")
	must(t, tools.Run(t.Context(), tools.Root(), []string{"CGO_ENABLED=0"}, "go", "build", "-ldflags=-w", "-o", probe, "./test/internal/realnode/probe/cmd"))
	return []string{"METARELAY_CLOUD=" + binaries.Cloud, "METARELAY_EDGE=" + binaries.Edge, probeVariable + "=" + probe}
}

func runAgain(ctx context.Context, t *testing.T, own cgroups, installed []string) error {
	dir := t.TempDir()
	cmd := exec.CommandContext(ctx, self, append(os.Args[1:], flagsFor(t)...)...)
	cmd.Env = slices.Concat(os.Environ(), installed, []string{send(sandboxVariable, own), "TMPDIR=" + dir, "NO_PROXY=*", "no_proxy=*"})
	cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
	// Go makes the mounts of an unshared namespace private, so none reaches the host.
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWNET, Unshareflags: syscall.CLONE_NEWNS, Setpgid: true, Pdeathsig: syscall.SIGKILL,
	}
	// The child dies with the thread that started it.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Run(); err != nil {
		return err
	}
	if _, err := os.Stat(filepath.Join(dir, enteredFile)); err != nil {
		return fmt.Errorf("it did not run: %w", err)
	}
	return nil
}

// flagsFor selects one test, and those of its subtests that were asked for.
func flagsFor(t *testing.T) []string {
	levels := strings.Split(t.Name(), "/")
	for i, name := range levels {
		levels[i] = "^" + regexp.QuoteMeta(name) + "$"
	}
	asked := strings.Split(flag.Lookup("test.run").Value.String(), "/")
	levels = append(levels, asked[min(len(levels), len(asked)):]...)
	flags := []string{"-test.run=" + strings.Join(levels, "/"), "-test.count=1", "-test.testlogfile="}
	if deadline, has := t.Deadline(); has {
		flags = append(flags, "-test.timeout="+max(time.Until(deadline)-cleanupTime, time.Second).String())
	}
	return flags
}
