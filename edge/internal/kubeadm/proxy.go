package kubeadm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	proxyKubeconfigs = "/var/lib/kubelet/pods/*/volumes/kubernetes.io~configmap/kube-proxy/kubeconfig.conf"
	volumeWait       = 2 * time.Minute
)

// route is how a node's agents reach the API.
type route int

const (
	direct route = iota
	behindEdge
)

// restartProxy has kube-proxy read its kubeconfig again, once the kubelet has renewed that. Its rules stay in the kernel meanwhile.
func (n Node) restartProxy(ctx context.Context, to route) error {
	running := n.proxies()
	if len(running) == 0 {
		return nil
	}
	n.say("Restarting kube-proxy")
	renewed := func(context.Context) (bool, error) { return n.proxyLeads(to), nil }
	if wait.PollUntilContextTimeout(ctx, time.Second/4, volumeWait, true, renewed) != nil {
		return fmt.Errorf("the kubelet has not renewed %s, so kube-proxy runs on as it was: see the kubelet's log, and run this again", proxyKubeconfigs)
	}
	var failures []error
	for _, pid := range n.proxies() {
		failures = append(failures, n.Stop(pid))
	}
	return errors.Join(failures...)
}

// proxyLeads is true too if kube-proxy has no such file.
func (n Node) proxyLeads(to route) bool {
	files, _ := filepath.Glob(n.path(proxyKubeconfigs)) // the pattern is valid
	return !slices.ContainsFunc(files, func(file string) bool {
		text, err := os.ReadFile(file)
		return err != nil || bytes.Contains(text, []byte("https://169.254.")) != (to == behindEdge)
	})
}

// proxies returns the processes of kube-proxy that run in pods, and so will be started again.
func (n Node) proxies() (pids []int) {
	processes, _ := filepath.Glob(n.path("/proc/[0-9]*")) // the pattern is valid
	for _, process := range processes {
		// Any may end meanwhile.
		name, _ := os.ReadFile(filepath.Join(process, "comm"))
		cgroups, _ := os.ReadFile(filepath.Join(process, "cgroup"))
		pid, err := strconv.Atoi(filepath.Base(process))
		if err == nil && string(name) == "kube-proxy\n" && bytes.Contains(cgroups, []byte("kubepods")) {
			pids = append(pids, pid)
		}
	}
	return pids
}
