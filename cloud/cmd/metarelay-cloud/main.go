// Command metarelay-cloud is a beehive host with nothing but the relay's cloud side in it.
package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/cli"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// gcPercent is below Go's default because much of the heap is objects' JSON, which costs a collection nothing.
const gcPercent = 30

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	config := cloud.DefaultConfig()
	os.Exit(command.Main(newCommand(&config), &config))
}

func newCommand(config *cloud.Config) *cobra.Command {
	root := &cobra.Command{
		Use:   "metarelay-cloud",
		Short: "Relay a cluster's resources to edge nodes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			relay, err := cloud.Register(cmd.Context(), *config)
			if err != nil {
				return err
			}
			running, stop := context.WithCancel(context.WithoutCancel(cmd.Context()))
			defer stop()
			defer context.AfterFunc(cmd.Context(), func() { relay.Drain(running); stop() })()
			return messagelayer.Host(running, relay.Wait)
		},
	}
	cli.AddClusterFlags(root.PersistentFlags(), config)
	cli.AddRelayFlags(root.Flags(), config)
	root.AddCommand(newTokenCommand(config), newNodeCommand(config), newCACommand(config), newCheckCommand(config))
	return root
}
