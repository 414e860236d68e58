package main

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/diagnose"
	"github.com/metarelay/metarelay/internal/checklist"
	"github.com/metarelay/metarelay/internal/command"
)

// newCheckCommand takes the edge's own flags. Without any, it checks what the systemd unit runs.
func newCheckCommand(config *edge.Config) *cobra.Command {
	check := checklist.Command("Try what an edge with these settings needs (default: "+unitSettings+"), and say how to mend what fails",
		func(ctx context.Context, list *checklist.List) { diagnose.Run(ctx, list, *config, "/") })
	addFlags(check.Flags(), config)
	command.DefaultToFile(check, unitSettings, "cloud")
	return check
}
