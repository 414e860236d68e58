// Package cli names the cloud's settings, as flags and so as the keys of its file. Their defaults are what the Config has.
package cli

import (
	"github.com/spf13/pflag"

	"github.com/metarelay/metarelay/cloud"
)

// DefaultFile is where CloudCore finds the relay's settings. It needs no flag, for which KubeEdge's chart has no value and at which a stock CloudCore would fail.
const DefaultFile = "/etc/metarelay/cloud.yaml"

// AddClusterFlags adds those that every command needs.
func AddClusterFlags(flags *pflag.FlagSet, config *cloud.Config) {
	flags.StringVar(&config.Kubeconfig, "kubeconfig", config.Kubeconfig, "kubeconfig file (default: as kubectl, or the pod's service account)")
	flags.StringVar(&config.SystemNamespace, "system-namespace", config.SystemNamespace, "namespace of the relay's CA and join tokens")
	flags.StringVar(&config.ServiceAccount, "service-account", config.ServiceAccount, "NAMESPACE/NAME of a service account to call the cluster as, with tokens that the kubeconfig's user asks for")
}

// AddRelayFlags adds those of a running relay.
func AddRelayFlags(flags *pflag.FlagSet, config *cloud.Config) {
	flags.StringVar(&config.Listen, "listen", config.Listen, "address that nodes connect to")
	flags.StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics; empty turns them off")
	flags.DurationVar(&config.InformerIdleTime, "informer-idle-time", config.InformerIdleTime, "how long an informer outlives its last listener")
	flags.DurationVar(&config.NodeCertLifetime, "node-cert-lifetime", config.NodeCertLifetime, "life of a node's certificate, which is renewed at half of it")
	flags.DurationVar(&config.NodeCertGrace, "node-cert-grace", config.NodeCertGrace, "how long after its certificate has expired a node still gets in")
	flags.StringVar(&config.JoinCAFile, "join-ca-file", config.JoinCAFile, "PEM file with the CAs whose node certificates, KubeEdge's or kubelets', serve in place of a join token (default none)")
	flags.StringSliceVar(&config.ServingAddresses, "serving-addresses", config.ServingAddresses, "addresses and ranges, besides loopback and link-local, that nodes may have serving certificates for")
	flags.StringVar(&config.ServingSigner, "serving-signer", config.ServingSigner, "signer of the nodes' serving certificates")
	flags.BoolVar(&config.ServingOmitLoopback, "serving-omit-loopback", config.ServingOmitLoopback, "keep localhost and loopback addresses out of those certificates, for clusters that reach their apiserver there")
	flags.BoolVar(&config.ReviewEachPod, "review-each-pod", config.ReviewEachPod, "check rights for each pod instead of each service account, for authorizers that tell pods apart")
	flags.Float32Var(&config.KubeAPIQPS, "kube-api-qps", config.KubeAPIQPS, "the cloud's own calls to the apiserver, per second")
	flags.IntVar(&config.KubeAPIBurst, "kube-api-burst", config.KubeAPIBurst, "how many of those calls may come at once")
	flags.StringSliceVar(&config.Namespaces, "namespaces", config.Namespaces, "the only namespaces to relay (default all)")
	flags.StringSliceVar(&config.Resources, "resources", config.Resources, "the only resources to relay, such as pods, deployments.apps or *.example.com (default all)")
	flags.StringSliceVar(&config.RelayAggregatedGroups, "relay-aggregated-groups", config.RelayAggregatedGroups, "aggregated API groups that show every caller the same objects, and may be held on nodes (default: all are forwarded)")
	flags.StringSliceVar(&config.Controllers, "controllers", config.Controllers, "controllers to run: *, NAME or -NAME, of views, forwarding, serving-certificates, node-status, token-cleaner, autonomy, node-labels and edge-upgrades")
	flags.DurationVar(&config.LeaderElectLeaseDuration, "leader-elect-lease-duration", config.LeaderElectLeaseDuration, "silence after which a leader is replaced, and a replica counts as dead")
	flags.DurationVar(&config.LeaderElectRenewDeadline, "leader-elect-renew-deadline", config.LeaderElectRenewDeadline, "how long a leader tries to renew its Lease before it steps down")
	flags.DurationVar(&config.LeaderElectRetryPeriod, "leader-elect-retry-period", config.LeaderElectRetryPeriod, "pause between attempts to get or renew the Lease")
	flags.DurationVar(&config.DrainTime, "drain-time", config.DrainTime, "longest time over which nodes are let go after SIGTERM")
	flags.BoolVar(&config.Pprof, "pprof", config.Pprof, "serve profiles at /debug/pprof/ on --admin-listen")
}
