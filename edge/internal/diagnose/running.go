package diagnose

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/edge/internal/status"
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
		n.Fail("edge", err.Error(), "Run `systemctl enable --now metarelay-edge`. If it does not stay up, `journalctl -u metarelay-edge` says why.")
		n.tryPorts(ctx)
		return
	}
	if report.Node != n.config.NodeName {
		n.Fail("edge", fmt.Sprintf("it runs as the node %q", report.Node), "Restart it, so that it takes these settings.")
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

// tryPorts is for an edge that does not run.
func (n *node) tryPorts(ctx context.Context) {
	for _, port := range []struct{ flag, address string }{{"--listen", n.config.Listen}, {"--insecure-listen", n.config.InsecureListen}, {"--admin-listen", n.config.AdminListen}} {
		if port.address == "" {
			continue
		}
		listener, err := (&net.ListenConfig{}).Listen(ctx, "tcp", port.address)
		if err == nil {
			_ = listener.Close() // nothing was accepted
		} else if errors.Is(err, syscall.EADDRINUSE) {
			n.Fail("ports", fmt.Sprintf("another program has %s, which is %s", port.address, port.flag), "Move that program, or choose another port.")
		}
	}
}
