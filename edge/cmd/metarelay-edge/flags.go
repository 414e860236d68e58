package main

import (
	"errors"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/metarelay/metarelay/edge"
)

// addFlags adds all but --admin-listen, which every command has.
func addFlags(flags *pflag.FlagSet, config *edge.Config) {
	flags.StringSliceVar(&config.Cloud, "cloud", nil, "addresses of metarelay-cloud, tried in turn")
	flags.StringVar(&config.NodeName, "node-name", "", "this node's name (default: the one in --join-cert-file)")
	flags.StringVar(&config.Token, "token", "", "join token, needed until the node has joined")
	flags.StringVar(&config.TokenFile, "token-file", "", "file that holds the join token")
	flags.StringVar(&config.JoinCertFile, "join-cert-file", "", "PEM file with the node's certificate from KubeEdge or of its kubelet, to join with in place of a token")
	flags.StringVar(&config.JoinKeyFile, "join-key-file", "", "PEM file with its key (default: --join-cert-file)")
	flags.StringVar(&config.CloudCAPin, "cloud-ca-pin", "", "the cloud to join with that certificate, as 'metarelay-cloud ca pin' prints it")
	flags.StringVar(&config.DataDir, "data-dir", config.DataDir, "directory of the node's identity and database")
	flags.StringVar(&config.Listen, "listen", config.Listen, "HTTPS address of the Kubernetes API")
	flags.StringVar(&config.TLSCertFile, "tls-cert-file", "", "PEM file with a serving certificate of your own, reloaded when it changes (default: one from the cluster's signer)")
	flags.StringVar(&config.TLSPrivateKeyFile, "tls-private-key-file", "", "PEM file with the key of --tls-cert-file")
	flags.StringVar(&config.InsecureListen, "insecure-listen", "", "loopback address of a plain HTTP API that acts as the node (default off)")
	flags.StringVar(&config.LinkLocalAddress, "link-local-address", "", "address in 169.254.0.0/16 to add to the node and serve pods on, at the port of --listen (default off)")
	flags.StringVar(&config.KubeletKubeconfig, "kubelet-kubeconfig", "", "file to write for a kubelet that is to use the edge; turns the overlays on, and needs --link-local-address (default off)")
	flags.StringArrayVar(&config.Views, "view", nil, "API path, with selectors, of a view that is always held; may be repeated")
	flags.DurationVar(&config.ViewIdleTime, "view-idle-time", config.ViewIdleTime, "how long a view stays live without a reader")
	flags.DurationVar(&config.ResyncPeriod, "resync-period", config.ResyncPeriod, "each view is checked after between one and two of these")
	flags.Var((*byteSize)(&config.DiskBudget), "disk-budget", "most JSON that all views together may hold")
	flags.Var((*byteSize)(&config.MemoryBudget), "memory-budget", "most memory for the views' indexes, histories and cached objects")
	flags.Var((*byteSize)(&config.RefreshBudget), "refresh-budget", "most bytes a day that refreshing unread views may cost the link")
	flags.StringVar(&config.EncryptionKeyFile, "encryption-key-file", "", "file with the key that the data directory is encrypted with (default off)")
	flags.BoolVar(&config.ConsistentReads, "consistent-reads", false, "while connected, have the apiserver confirm each read without a resourceVersion")
	flags.DurationVar(&config.OfflineTokenGrace, "offline-token-grace", config.OfflineTokenGrace, "how long an outage keeps a token working: from its expiry, or from the start of the outage if it has none")
	flags.IntVar(&config.MaxViews, "max-views", config.MaxViews, "most views in use at once")
	flags.IntVar(&config.MaxViewsPerCaller, "max-views-per-caller", config.MaxViewsPerCaller, "most of those that one user has opened")
	flags.IntVar(&config.MaxWatches, "max-watches", config.MaxWatches, "most open watches")
	flags.IntVar(&config.MaxWatchesPerCaller, "max-watches-per-caller", config.MaxWatchesPerCaller, "most open watches of one user")
	flags.BoolVar(&config.Pprof, "pprof", false, "serve profiles at /debug/pprof/ on --admin-listen")
}

// byteSize is a flag written as Kubernetes writes sizes.
type byteSize int64

func (b *byteSize) Type() string { return "size" }

func (b *byteSize) String() string {
	return resource.NewQuantity(int64(*b), resource.BinarySI).String()
}

func (b *byteSize) Set(text string) error {
	// "512m" is half a byte, and never what is meant.
	size, err := resource.ParseQuantity(text)
	if err != nil || text[len(text)-1] == 'm' {
		return errors.New("expected a size such as 512Mi, 2Gi or 500M")
	}
	*b = byteSize(size.Value())
	return nil
}
