package diagnose

import (
	"context"
	"fmt"
	"strings"

	"github.com/metarelay/metarelay/edge/internal/kubeadm"
	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/internal/command"
)

func (n *node) tryKubelet(ctx context.Context) {
	const attach = "Run `metarelay-edge kubelet attach`, or give the kubelet that --kubeconfig by hand. If it was detached for good, remove --kubelet-kubeconfig."
	machine, kubelet, ours := kubeadm.Node{Root: n.root}, n.findProgram("kubelet"), n.config.KubeletKubeconfig
	if kubelet == nil && ours == "" {
		return
	}
	theirs := kubelet.file("--kubeconfig")
	switch name := machine.KubeletName(); {
	case name != "" && name != n.config.NodeName:
		n.Fail("kubelet", fmt.Sprintf("it is the node %q, so its pods' tokens do not work at the edge of %q", name, n.config.NodeName), "Give the edge that name.")
	case kubelet == nil:
		n.Warn("kubelet", "none runs", "Start it, and check again.")
	case theirs != ours && n.leadsToAnEdge(theirs):
		n.Fail("kubelet", "it calls the edge by "+theirs+", which is not the edge's --kubelet-kubeconfig", "Set that, or run `metarelay-edge kubelet detach`.")
	case ours == "":
		n.Pass("kubelet", "it talks to the apiserver itself, so only pods that are pointed at the edge use that")
	case theirs != ours:
		n.Fail("kubelet", fmt.Sprintf("it uses %q and not %s, so the node will not boot offline", theirs, ours), attach)
	case n.running == nil || !n.running.Link.Up:
		n.Skip("kubelet", "it is behind the edge; to try that takes a running edge with a link")
	default:
		if err := n.settle(ctx, func() error { return machine.TryAttached(ctx, ours) }); err != nil {
			n.Fail("kubelet", err.Error(), "See `metarelay-edge status`, and Troubleshooting in docs/operations.md.")
			return
		}
		n.Pass("kubelet", "it is behind the edge, which holds what a reboot needs")
	}
}

func (n *node) leadsToAnEdge(kubeconfig string) bool {
	text, _ := command.ReadSmallFile(n.path(kubeconfig)) // then it does not
	return strings.Contains(string(text), nodeca.KubeletServerName)
}
