package cloud

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// Config is the cloud's settings. Start from DefaultConfig. Each field is the
// flag of the same name; docs/configuration.md describes them.
type Config struct {
	// Kubeconfig is a file's path. If empty, the cluster is found as kubectl or a pod would find it.
	Kubeconfig string
	// RESTConfig, if set, is used instead of Kubeconfig.
	RESTConfig *rest.Config
	// Listen is where nodes connect.
	Listen string
	// AdminListen is where health and metrics are served. Empty turns that off.
	AdminListen string
	// SystemNamespace holds the relay's CA and join tokens.
	SystemNamespace string
	// InformerIdleTime is how long an informer outlives its last listener.
	InformerIdleTime time.Duration
	// NodeCertLifetime is that of a node's certificate. NodeCertGrace is how long after that the node still gets in.
	NodeCertLifetime, NodeCertGrace time.Duration
	// ServingAddresses are the addresses and ranges, besides loopback and link-local ones, that nodes may have serving certificates for.
	ServingAddresses []string
	// KubeAPIQPS and KubeAPIBurst limit the cloud's own calls to the apiserver.
	KubeAPIQPS   float32
	KubeAPIBurst int
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{
		Listen: ":10010", AdminListen: "127.0.0.1:10011", SystemNamespace: "metarelay-system",
		InformerIdleTime: time.Minute, KubeAPIQPS: 200, KubeAPIBurst: 400,
		NodeCertLifetime: 90 * 24 * time.Hour, NodeCertGrace: 365 * 24 * time.Hour,
	}
}

// check names every mistake at once.
func (c Config) check() (servingAddresses []netip.Prefix, err error) {
	var errs []error
	for _, text := range c.ServingAddresses {
		prefix, err := netip.ParsePrefix(text)
		if address, single := netip.ParseAddr(text); single == nil {
			prefix = netip.PrefixFrom(address, address.BitLen())
		} else if err != nil {
			errs = append(errs, fmt.Errorf("--serving-addresses: %q is neither an IP address nor a range such as 192.0.2.0/24", text))
		}
		servingAddresses = append(servingAddresses, prefix)
	}
	if c.NodeCertLifetime < time.Second || c.NodeCertGrace < 0 {
		errs = append(errs, errors.New("--node-cert-lifetime must be at least 1s, and --node-cert-grace must not be negative"))
	}
	if c.Listen == "" {
		errs = append(errs, errors.New("--listen must not be empty"))
	}
	if len(validation.IsDNS1123Label(c.SystemNamespace)) > 0 {
		errs = append(errs, fmt.Errorf("--system-namespace: %q is no namespace name", c.SystemNamespace))
	}
	if c.InformerIdleTime < 0 {
		errs = append(errs, errors.New("--informer-idle-time must not be negative"))
	}
	if !(c.KubeAPIQPS > 0) || c.KubeAPIBurst < 1 {
		errs = append(errs, errors.New("--kube-api-qps and --kube-api-burst must be positive"))
	}
	return servingAddresses, errors.Join(errs...)
}

func (c Config) cluster() (*cluster.Cluster, error) {
	config := c.RESTConfig
	if config == nil {
		var err error
		if config, err = cluster.LoadConfig(c.Kubeconfig); err != nil {
			return nil, err
		}
	}
	return cluster.New(config, c.KubeAPIQPS, c.KubeAPIBurst)
}
