// Package kubeadm moves the kubelet of a node that kubeadm has set up behind the edge, and back.
// It adds one systemd drop-in, and changes nothing of kubeadm's.
package kubeadm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/edge/internal/pods"
)

const (
	dropInFile = "/etc/systemd/system/kubelet.service.d/20-metarelay.conf"
	// arguments is the variable in which kubeadm's own drop-in has the kubeconfig.
	arguments = "KUBELET_KUBECONFIG_ARGS"
	// CertificateFile is where a kubelet keeps the client certificate that it rotates.
	CertificateFile = "/var/lib/kubelet/pki/kubelet-client-current.pem"
	announceWait    = 15 * time.Second
)

const dropIn = `# Made by "metarelay-edge kubelet attach", and removed by "metarelay-edge kubelet detach".
[Unit]
Wants=metarelay-edge.service
After=metarelay-edge.service

[Service]
Environment="` + arguments + `=--kubeconfig=%s"
ExecStartPre=-%s kubelet prepare
`

// Node is the machine that the steps are taken on.
type Node struct {
	// Root is "/" but in tests.
	Root string
	// Systemctl runs that, and returns what it prints.
	Systemctl func(ctx context.Context, args ...string) (string, error)
	// Stop ends a process.
	Stop func(pid int) error
	// Out hears of each step.
	Out io.Writer
}

func (n Node) path(name string) string { return filepath.Join(n.Root, name) }

func (n Node) say(text string) { fmt.Fprintln(n.Out, text) }

// Attach has the kubelet use the edge whose settings are in a file. program is this one's path.
// It leaves the kubelet alone unless the edge has shown that it can serve it.
func (n Node) Attach(ctx context.Context, settingsFile, program string) error {
	if unit, err := n.Systemctl(ctx, "cat", "kubelet"); err != nil || !strings.Contains(unit, arguments) {
		return errors.Join(fmt.Errorf("this node has no kubelet.service with kubeadm's $%s: give its kubelet --kubeconfig by hand, as docs/node.md says", arguments), err)
	}
	kubeconfig, err := n.switchOn(ctx, settingsFile)
	if err != nil {
		return err
	}
	n.say("Checking that the edge can serve the kubelet")
	if err := n.await(ctx, kubeconfig, servingWait, (*caller).served); err != nil {
		return fmt.Errorf("the kubelet is left as it was: %w", err)
	}
	if strings.ContainsAny(kubeconfig+program, " \t\n\"'\\%$") {
		return fmt.Errorf("systemd would not read %q or %q as one word", kubeconfig, program)
	}
	if err := os.MkdirAll(filepath.Dir(n.path(dropInFile)), 0o755); err != nil { //nolint:gosec // as systemd's own
		return err
	}
	if err := os.WriteFile(n.path(dropInFile), fmt.Appendf(nil, dropIn, kubeconfig, program), 0o644); err != nil { //nolint:gosec // likewise
		return err
	}
	if err := n.restartKubelet(ctx); err != nil {
		return err
	}
	if err := n.restartProxy(ctx, behindEdge); err != nil {
		return err
	}
	n.say("Waiting until the node holds what a reboot needs")
	if err := n.await(ctx, kubeconfig, preparedWait, (*caller).prepared); err != nil {
		return fmt.Errorf("the kubelet is behind the edge, but the node might not boot offline; run this again when the link is good: %w", err)
	}
	n.say("The kubelet is behind the edge")
	return nil
}

// Detach has the kubelet talk to the apiserver itself. It needs no edge, and leaves that running for the pods which use it.
func (n Node) Detach(ctx context.Context) error {
	probed := time.After(n.announceRestart(ctx))
	if err := os.Remove(n.path(dropInFile)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := n.restartKubelet(ctx); err != nil {
		return err
	}
	// Until the kubelet has probed the pods, only a kube-proxy that is behind the edge has them as ready.
	select {
	case <-probed:
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := n.restartProxy(ctx, direct); err != nil {
		return err
	}
	n.say("The kubelet talks to the apiserver itself")
	return nil
}

func (n Node) restartKubelet(ctx context.Context) error {
	n.say("Restarting the kubelet")
	if _, err := n.Systemctl(ctx, "daemon-reload"); err != nil {
		return err
	}
	_, err := n.Systemctl(ctx, "restart", "kubelet")
	return err
}

var kubeconfigInDropIn = regexp.MustCompile(`--kubeconfig=([^"]+)`)

// announceRestart lists the pods as a kubelet that starts does, and returns for how long the edge then keeps them ready. Without an edge that is 0.
func (n Node) announceRestart(ctx context.Context) (longest time.Duration) {
	text, _ := os.ReadFile(n.path(dropInFile)) // the kubelet may not be attached
	kubeconfig := kubeconfigInDropIn.FindSubmatch(text)
	if kubeconfig == nil {
		return 0
	}
	c, err := n.readCaller(string(kubeconfig[1]))
	if err != nil {
		return 0
	}
	ctx, cancel := context.WithTimeout(ctx, announceWait)
	defer cancel()
	var list corev1.PodList
	if answer, _, err := c.do(ctx, http.MethodGet, c.podsPath(), ""); err != nil || json.Unmarshal(answer, &list) != nil {
		return 0
	}
	for i := range list.Items {
		longest = max(longest, pods.GraceOf(&list.Items[i]))
	}
	return longest
}
