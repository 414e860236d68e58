package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/cli"
	"github.com/metarelay/metarelay/cloud/internal/diagnose"
	"github.com/metarelay/metarelay/internal/checklist"
	"github.com/metarelay/metarelay/internal/command"
)

func newCheckCommand(config *cloud.Config) *cobra.Command {
	var options diagnose.Options
	check := checklist.Command("Try what a cloud with these settings needs (default: "+cli.DefaultFile+"), and say how to mend what fails", func(ctx context.Context, list *checklist.List) {
		diagnose.Run(ctx, list, *config, clusterOptions(config), options)
	})
	cli.AddRelayFlags(check.Flags(), config)
	check.Flags().StringSliceVar(&options.Addresses, "address", nil, "addresses that the nodes have as --cloud, to try from here (default: --listen, on this machine)")
	check.Flags().DurationVar(&options.Wait, "wait", 0, "how long to wait for a replica that is starting")
	command.DefaultToFile(check, cli.DefaultFile, "kubeconfig")
	return check
}
