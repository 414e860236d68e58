// Command metarelay-edge is a beehive host with nothing but the relay's node side in it.
package main

import (
	"errors"
	"os"
	"runtime/debug"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// gcPercent trades a little processor time for memory, which small boards lack. Most of the heap is JSON, which the collector need not read.
const gcPercent = 40

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	config := edge.DefaultConfig()
	os.Exit(command.Main(newCommand(&config), &config))
}

func newCommand(config *edge.Config) *cobra.Command {
	root := &cobra.Command{
		Use:   "metarelay-edge --cloud HOST:PORT --node-name NAME [--token TOKEN]",
		Short: "Serve the Kubernetes API to the pods of an edge node, online and offline",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if config.MemoryBudget == 0 || config.RefreshBudget == 0 {
				return errors.New("--memory-budget and --refresh-budget must be positive")
			}
			relay, err := edge.Register(*config)
			if err != nil {
				return err
			}
			// The ports are open and the kubeconfig is written, so systemd may start the kubelet.
			if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
				klog.ErrorS(err, "Cannot tell systemd that the edge has started")
			}
			return messagelayer.Host(cmd.Context(), relay.Wait)
		},
	}
	root.PersistentFlags().StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics; empty turns them off")
	addFlags(root.Flags(), config)
	root.AddCommand(newStatusCommand(config), newCheckCommand(config), newKubeletCommand())
	return root
}
