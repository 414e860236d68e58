package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func openAuthority(ctx context.Context, config *cloud.Config) (*authority.Authority, error) {
	rest, err := cluster.LoadConfig(config.Kubeconfig)
	if err != nil {
		return nil, err
	}
	kube, err := cluster.New(rest, config.KubeAPIQPS, config.KubeAPIBurst)
	if err != nil {
		return nil, err
	}
	return authority.Open(ctx, kube, config.SystemNamespace)
}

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
			ca, err := openAuthority(cmd.Context(), config)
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
	return command.Group("token", "Manage the tokens that nodes join with", create)
}
