package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/command"
)

// openAuthority is for a command that has nothing to do unless there is a CA.
func openAuthority(ctx context.Context, config *cloud.Config) (*authority.Authority, *cluster.Cluster, error) {
	return openWith(ctx, config, authority.Options{Namespace: config.SystemNamespace, Existing: true})
}

func clusterOptions(config *cloud.Config) cluster.Options {
	return cluster.Options{Kubeconfig: config.Kubeconfig, ServiceAccount: config.ServiceAccount, QPS: config.KubeAPIQPS, Burst: config.KubeAPIBurst}
}

func openWith(ctx context.Context, config *cloud.Config, options authority.Options) (*authority.Authority, *cluster.Cluster, error) {
	kube, err := clusterOptions(config).Connect()
	if err != nil {
		return nil, nil, err
	}
	ca, err := authority.Open(ctx, kube, options)
	return ca, kube, err
}

func newCACommand(config *cloud.Config) *cobra.Command {
	return command.Group("ca", "Show the relay's CA", &cobra.Command{
		Use:   "pin",
		Short: "Print what nodes know the cloud by, for their --cloud-ca-pin; it is no secret",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ca, _, err := openAuthority(cmd.Context(), config)
			if err != nil {
				return err
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), ca.Pin())
			return err
		},
	})
}
