// Command metarelay-cloud is a beehive host with nothing but the relay's cloud side in it.
package main

import (
	"context"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/metarelay/metarelay/cloud"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// gcPercent is below Go's default because much of the heap is objects' JSON, which costs a collection nothing.
const gcPercent = 50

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
	flags.StringVar(&config.ServingSigner, "serving-signer", config.ServingSigner, "signer of the nodes' serving certificates")
	flags.BoolVar(&config.ServingOmitLoopback, "serving-omit-loopback", false, "keep localhost and loopback addresses out of those certificates, for clusters that reach their apiserver there")
	flags.BoolVar(&config.ReviewEachPod, "review-each-pod", false, "check rights for each pod instead of each service account, for authorizers that tell pods apart")
	flags.Float32Var(&config.KubeAPIQPS, "kube-api-qps", config.KubeAPIQPS, "the cloud's own calls to the apiserver, per second")
	flags.IntVar(&config.KubeAPIBurst, "kube-api-burst", config.KubeAPIBurst, "how many of those calls may come at once")
	flags.StringSliceVar(&config.Namespaces, "namespaces", nil, "the only namespaces to relay (default all)")
	flags.StringSliceVar(&config.Resources, "resources", nil, "the only resources to relay, such as pods, deployments.apps or *.example.com (default all)")
	flags.StringSliceVar(&config.RelayAggregatedGroups, "relay-aggregated-groups", nil, "aggregated API groups that show every caller the same objects, and may be held on nodes (default: all are forwarded)")
	flags.StringSliceVar(&config.Controllers, "controllers", config.Controllers, "controllers to run: *, NAME or -NAME, of views, forwarding, serving-certificates, node-status, token-cleaner, autonomy, node-labels and edge-upgrades")
	flags.DurationVar(&config.LeaderElectLeaseDuration, "leader-elect-lease-duration", config.LeaderElectLeaseDuration, "silence after which a leader is replaced, and a replica counts as dead")
	flags.DurationVar(&config.LeaderElectRenewDeadline, "leader-elect-renew-deadline", config.LeaderElectRenewDeadline, "how long a leader tries to renew its Lease before it steps down")
	flags.DurationVar(&config.LeaderElectRetryPeriod, "leader-elect-retry-period", config.LeaderElectRetryPeriod, "pause between attempts to get or renew the Lease")
	flags.DurationVar(&config.DrainTime, "drain-time", config.DrainTime, "longest time over which nodes are let go after SIGTERM")
	flags.BoolVar(&config.Pprof, "pprof", false, "serve profiles at /debug/pprof/ on --admin-listen")
	root.AddCommand(newTokenCommand(config), newNodeCommand(config))
	return root
}
