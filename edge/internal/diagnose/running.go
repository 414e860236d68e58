package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/internal/checklist"
)

// settleTime covers the longest pause between an edge's attempts to connect.
const settleTime = 20 * time.Second

// settle repeats a try while an edge that has just started may still get there, and returns its last outcome.
func (n *node) settle(ctx context.Context, try func() error) error {
	problem := try()
	if problem != nil && n.admitted {
		_ = wait.PollUntilContextTimeout(ctx, time.Second/4, settleTime, false, func(context.Context) (bool, error) { // problem has the outcome
			problem = try()
			return problem == nil, nil
		})
	}
	return problem
}

func (n *node) tryRunning(ctx context.Context) {
	if n.config.AdminListen == "" {
		n.Skip("edge", "with an empty --admin-listen it cannot be asked")
		return
	}
	report, err := status.Fetch(ctx, n.config.AdminListen)
	if err != nil {
		n.Fail("edge", err.Error(), "Run `systemctl enable metarelay-edge` and `systemctl restart metarelay-edge`. If it does not stay up, `journalctl -u metarelay-edge` says why.")
		n.tryPorts(ctx)
		return
	}
	if differences := n.differences(report); differences != "" {
		n.Fail("edge", "it runs with "+differences, "Restart it, so that it takes these settings, or pass those that it has.")
		return
	}
	n.Pass("edge", "runs, as release "+report.Version)
	err = n.settle(ctx, func() error {
		if latest, err := status.Fetch(ctx, n.config.AdminListen); err == nil {
			report = latest
		}
		if !report.Link.Up {
			return errors.New(report.Link.Problem)
		}
		return nil
	})
	n.running = &report
	if err != nil {
		n.Fail("link", "down: "+err.Error(), cmp.Or(report.Link.Advice, "See the edge's log."))
		return
	}
	n.Pass("link", "up, to "+report.Link.Address)
}

func (n *node) differences(report status.Report) string {
	settings := []checklist.Setting{{Flag: "--node-name", Running: report.Node, Checked: n.config.NodeName}}
	if running := report.Settings; running != nil {
		dataDir, _ := filepath.Abs(n.config.DataDir) // without a working directory, it differs
		settings = append(settings, []checklist.Setting{
			{Flag: "--cloud", Running: strings.Join(running.Cloud, ","), Checked: strings.Join(n.config.Cloud, ",")},
			{Flag: "--data-dir", Running: running.DataDir, Checked: dataDir},
			{Flag: "--listen", Running: running.Listen, Checked: n.config.Listen},
			{Flag: "--insecure-listen", Running: running.InsecureListen, Checked: n.config.InsecureListen},
			{Flag: "--link-local-address", Running: running.LinkLocalAddress, Checked: n.config.LinkLocalAddress},
			{Flag: "--kubelet-kubeconfig", Running: running.KubeletKubeconfig, Checked: n.config.KubeletKubeconfig},
			{Flag: "--join-cert-file", Running: running.JoinCertFile, Checked: n.config.JoinCertFile},
			{Flag: "--cloud-ca-pin", Running: running.CloudCAPin, Checked: n.config.CloudCAPin},
		}...)
	}
	return checklist.Differences(settings)
}

// tryPorts is for an edge that does not answer.
func (n *node) tryPorts(ctx context.Context) {
	for _, port := range []struct{ flag, address string }{{"--listen", n.config.Listen}, {"--insecure-listen", n.config.InsecureListen}, {"--admin-listen", n.config.AdminListen}} {
		if port.address == "" {
			continue
		}
		listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", port.address)
		if err == nil {
			_ = listener.Close() // nothing was accepted
		} else if errors.Is(err, syscall.EADDRINUSE) {
			n.Fail("ports", fmt.Sprintf("%s, which is %s, is taken", port.address, port.flag), "If an edge has it, restart that or pass its --admin-listen. Otherwise move the other program, or choose another port.")
		}
	}
}
