package main

import (
	"context"
	"os"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/diagnose"
	"github.com/metarelay/metarelay/internal/checklist"
)

// newCheckCommand takes the edge's own flags. Without any, it checks what the systemd unit runs.
func newCheckCommand(config *edge.Config) *cobra.Command {
	check := checklist.Command("Try what an edge with these settings needs (default: "+unitSettings+"), and say how to mend what fails",
		func(ctx context.Context, list *checklist.List) { diagnose.Run(ctx, list, *config, "/") })
	addFlags(check.Flags(), config)
	check.PersistentPreRunE = func(cmd *cobra.Command, args []string) error {
		if _, err := os.Stat(unitSettings); !os.IsNotExist(err) && !cmd.Flags().Changed("config") && !cmd.Flags().Changed("cloud") {
			if err := cmd.Flags().Set("config", unitSettings); err != nil {
				return err
			}
		}
		return cmd.Root().PersistentPreRunE(cmd, args)
	}
	return check
}
