// Command metarelay-edge is a beehive host with nothing but the relay's node side in it.
package main

import (
	"errors"
	"os"
	"runtime/debug"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// gcPercent trades a little processor time for memory, which small boards lack. Most of the heap is JSON, which the collector need not read.
const gcPercent = 40

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	config := edge.DefaultConfig()
	os.Exit(command.Main(newCommand(&config), &config))
}

func newCommand(config *edge.Config) *cobra.Command {
	root := &cobra.Command{
		Use:   "metarelay-edge --cloud HOST:PORT --node-name NAME [--token TOKEN]",
		Short: "Serve the Kubernetes API to the pods of an edge node, online and offline",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if config.MemoryBudget == 0 || config.RefreshBudget == 0 {
				return errors.New("--memory-budget and --refresh-budget must be positive")
			}
			relay, err := edge.Register(*config)
			if err != nil {
				return err
			}
			// The ports are open and the kubeconfig is written, so systemd may start the kubelet.
			if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
				klog.ErrorS(err, "Cannot tell systemd that the edge has started")
			}
			return messagelayer.Host(cmd.Context(), relay.Wait)
		},
	}
	flags := root.Flags()
	flags.StringSliceVar(&config.Cloud, "cloud", nil, "addresses of metarelay-cloud, tried in turn")
	flags.StringVar(&config.NodeName, "node-name", "", "this node's name")
	flags.StringVar(&config.Token, "token", "", "join token, needed until the node has joined")
	flags.StringVar(&config.TokenFile, "token-file", "", "file that holds the join token")
	flags.StringVar(&config.DataDir, "data-dir", config.DataDir, "directory of the node's identity and database")
	flags.StringVar(&config.Listen, "listen", config.Listen, "HTTPS address of the Kubernetes API")
	flags.StringVar(&config.TLSCertFile, "tls-cert-file", "", "PEM file with a serving certificate of your own, reloaded when it changes (default: one from the cluster's signer)")
	flags.StringVar(&config.TLSPrivateKeyFile, "tls-private-key-file", "", "PEM file with the key of --tls-cert-file")
	flags.StringVar(&config.InsecureListen, "insecure-listen", "", "loopback address of a plain HTTP API that acts as the node (default off)")
	flags.StringVar(&config.LinkLocalAddress, "link-local-address", "", "address in 169.254.0.0/16 to add to the node and serve pods on, at the port of --listen (default off)")
	flags.StringVar(&config.KubeletKubeconfig, "kubelet-kubeconfig", "", "file to write for a kubelet that is to use the edge; turns the overlays on, and needs --link-local-address (default off)")
	root.PersistentFlags().StringVar(&config.AdminListen, "admin-listen", config.AdminListen, "address of health checks and metrics; empty turns them off")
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
	root.AddCommand(newStatusCommand(config), newKubeletCommand())
	return root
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
