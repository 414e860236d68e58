// Package command is what the two programs' command lines have in common:
// signals, logging, the configuration file and how a failure is reported.
package command

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/internal/version"
)

// Main runs a program and returns its exit code. SIGTERM and SIGINT end the command's
// context. settings points to what the root command's flags fill.
func Main(root *cobra.Command, settings interface{ Validate() error }) int {
	logging := flag.NewFlagSet("klog", flag.ContinueOnError)
	klog.InitFlags(logging)
	root.PersistentFlags().AddGoFlag(logging.Lookup("v"))
	root.PersistentFlags().Lookup("v").Usage = "log verbosity, 0 to 10"
	addFile(root, settings.Validate)
	addPrintConfig(root)
	// No template is set: one would keep every unused method in the program, and in its memory.
	root.Version = version.Get()
	root.AddCommand(&cobra.Command{
		Use: "version", Short: "Print the release", Args: cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			fmt.Fprintln(cmd.OutOrStdout(), root.Name(), "version", root.Version)
		},
	})
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see %s --help)", err, cmd.CommandPath())
	})

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal kills
	err := root.ExecuteContext(ctx)
	klog.Flush()
	if err != nil && ctx.Err() == nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", root.Name(), err)
		return 1
	}
	return 0
}

// Group is a command that only has subcommands. Unlike cobra's own, it fails on one that it does not know.
func Group(name, short string, subcommands ...*cobra.Command) *cobra.Command {
	group := &cobra.Command{Use: name, Short: short, Args: cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() }}
	group.AddCommand(subcommands...)
	return group
}
