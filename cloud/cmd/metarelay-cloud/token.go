package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func newTokenCommand(config *cloud.Config) *cobra.Command {
	var node string
	var ttl time.Duration
	create := &cobra.Command{
		Use:   "create",
		Short: "Print a new join token",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if ttl <= 0 {
				return errors.New("--ttl must be positive")
			}
			// An empty --node is more likely an unset variable than a wish for a token that admits any node.
			if err := protocol.CheckNodeName(node); err != nil && (node != "" || cmd.Flags().Changed("node")) {
				return fmt.Errorf("--node: %w", err)
			}
			ca, _, err := openWith(cmd.Context(), config, authority.Options{Namespace: config.SystemNamespace})
			if err != nil {
				return err
			}
			token, err := ca.CreateToken(cmd.Context(), node, ttl)
			if err != nil {
				return fmt.Errorf("cannot store the token: %w", err)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), token.Text())
			return err
		},
	}
	create.Flags().StringVar(&node, "node", "", "the only node that may join with the token")
	create.Flags().DurationVar(&ttl, "ttl", 24*time.Hour, "how long the token can be used")
	return command.Group("token", "Manage the tokens that nodes join with", create, newTokenListCommand(config), newTokenDeleteCommand(config))
}

func newTokenListCommand(config *cloud.Config) *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the join tokens, without their secrets",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ca, _, err := openAuthority(cmd.Context(), config)
			if err != nil {
				return err
			}
			tokens, err := ca.Tokens(cmd.Context())
			if err != nil {
				return err
			}
			rows := [][]string{{"ID", "NODE", "EXPIRES"}}
			for _, token := range tokens {
				expires := token.Expires.Format(time.RFC3339)
				if time.Now().After(token.Expires) {
					expires += " (expired)"
				}
				rows = append(rows, []string{token.ID, cmp.Or(token.Node, "<any>"), expires})
			}
			return command.PrintTable(cmd.OutOrStdout(), rows)
		},
	}
}

func newTokenDeleteCommand(config *cloud.Config) *cobra.Command {
	return &cobra.Command{
		Use:   "delete ID|TOKEN",
		Short: "Delete a join token; nodes that have joined with it stay",
		Args:  cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ca, _, err := openAuthority(cmd.Context(), config)
			if err != nil {
				return err
			}
			return ca.DeleteToken(cmd.Context(), args[0])
		},
	}
}
