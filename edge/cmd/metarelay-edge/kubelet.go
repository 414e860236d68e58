package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/edge/internal/kubeadm"
	"github.com/metarelay/metarelay/internal/command"
)

// unitSettings is the file that deploy/metarelay-edge.service names.
const unitSettings = "/etc/metarelay/edge.yaml"

func newKubeletCommand() *cobra.Command {
	return command.Group("kubelet", "Move the kubelet of a kubeadm node behind the edge, or back",
		step("attach", "Put the kubelet and kube-proxy behind the edge; running pods go on", func(cmd *cobra.Command, node kubeadm.Node) error {
			program, err := os.Executable()
			if err != nil {
				return err
			}
			return node.Attach(cmd.Context(), cmp.Or(cmd.Flag("config").Value.String(), unitSettings), program)
		}),
		newDetachCommand(),
		step("prepare", "Set an expired certificate of the kubelet's aside; systemd runs this before the kubelet", func(_ *cobra.Command, node kubeadm.Node) error {
			return node.Prepare()
		}))
}

func newDetachCommand() *cobra.Command {
	var force bool
	detach := step("detach", "Have them talk to the apiserver itself again; needs no running edge", func(cmd *cobra.Command, node kubeadm.Node) error {
		if !force {
			if err := node.CheckAPIServer(cmd.Context()); err != nil {
				return fmt.Errorf("the kubelet is left as it was, since it would not reach the apiserver, and a reboot would then start no pod; --force goes on all the same: %w", err)
			}
		}
		return node.Detach(cmd.Context())
	})
	detach.Flags().BoolVar(&force, "force", false, "detach even if the apiserver does not answer")
	return detach
}

func step(name, short string, take func(*cobra.Command, kubeadm.Node) error) *cobra.Command {
	return &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error {
		if os.Geteuid() != 0 {
			return errors.New("run this as root, on the node")
		}
		return take(cmd, kubeadm.Node{Root: "/", Systemctl: systemctl, Stop: func(pid int) error { return syscall.Kill(pid, syscall.SIGTERM) }, Out: cmd.OutOrStdout()})
	}}
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput() //nolint:gosec // the arguments are constants
	if err != nil {
		return "", fmt.Errorf("systemctl %s: %w: %s", strings.Join(args, " "), err, strings.TrimSpace(string(output)))
	}
	return string(output), nil
}
