// Command metarelay-cloud is a beehive host with nothing but the relay's cloud side in it.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

func main() { os.Exit(command.Main(newCommand())) }

func newCommand() *cobra.Command {
	config := cloud.DefaultConfig()
	root := &cobra.Command{
		Use:   "metarelay-cloud",
		Short: "Relay a cluster's resources to edge nodes",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			relay, err := cloud.Register(cmd.Context(), config)
			if err != nil {
				return err
			}
			return messagelayer.Host(cmd.Context(), relay.Wait)
		},
	}
	shared := root.PersistentFlags()
	shared.StringVar(&config.Kubeconfig, "kubeconfig", "", "kubeconfig file (default: as kubectl, or the pod's service account)")
	shared.StringVar(&config.SystemNamespace, "system-namespace", config.SystemNamespace, "namespace of the relay's CA and join tokens")
	flags := root.Flags()
	flags.StringVar(&config.Listen, "listen", config.Listen, "address that nodes connect to")
	flags.StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics; empty turns them off")
	flags.DurationVar(&config.InformerIdleTime, "informer-idle-time", config.InformerIdleTime, "how long an informer outlives its last listener")
	flags.DurationVar(&config.NodeCertLifetime, "node-cert-lifetime", config.NodeCertLifetime, "life of a node's certificate, which is renewed at half of it")
	flags.DurationVar(&config.NodeCertGrace, "node-cert-grace", config.NodeCertGrace, "how long after its certificate has expired a node still gets in")
	flags.StringSliceVar(&config.ServingAddresses, "serving-addresses", nil, "addresses and ranges, besides loopback and link-local, that nodes may have serving certificates for")
	flags.Float32Var(&config.KubeAPIQPS, "kube-api-qps", config.KubeAPIQPS, "the cloud's own calls to the apiserver, per second")
	flags.IntVar(&config.KubeAPIBurst, "kube-api-burst", config.KubeAPIBurst, "how many of those calls may come at once")
	root.AddCommand(newTokenCommand(&config), newNodeCommand(&config))
	return root
}
