package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/internal/command"
)

func newNodeCommand(config *cloud.Config) *cobra.Command {
	var unjoined bool
	revoke := &cobra.Command{
		Use:   "revoke NAME",
		Short: "Drop a node's link on every replica, and keep it out",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ca, _, err := openAuthority(cmd.Context(), config)
			if err != nil {
				return err
			}
			if unjoined {
				if err := ca.Bar(cmd.Context(), args[0]); err != nil {
					return err
				}
			}
			err = ca.Revoke(cmd.Context(), args[0])
			if errors.Is(err, authority.ErrNotJoined) {
				return fmt.Errorf("%w; --unjoined keeps that name out all the same", err)
			}
			if err != nil {
				return err
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "node %q revoked\n", args[0])
			return err
		},
	}
	revoke.Flags().BoolVar(&unjoined, "unjoined", false, "also if the node has not joined yet, so that no certificate of that name can")
	return command.Group("node", "Manage the nodes that have joined", newNodeListCommand(config), revoke)
}
