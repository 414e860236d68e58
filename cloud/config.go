package cloud

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/leader"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/internal/serve"
)

// Config is the cloud's settings. Start from DefaultConfig. Each field is the
// flag of the same name; docs/configuration.md describes them.
type Config struct {
	// Kubeconfig is a file's path. If empty, the cluster is found as kubectl or a pod would find it.
	Kubeconfig string
	// RESTConfig, if set, is used instead of Kubeconfig.
	RESTConfig *rest.Config
	// ServiceAccount, if set, is the NAMESPACE/NAME that the relay calls the cluster as. The host's own account only gets its tokens.
	ServiceAccount string
	// Listen is where nodes connect.
	Listen string
	// AdminListen is where health and metrics are served. Empty turns that off.
	AdminListen string
	// SystemNamespace holds the relay's CA and join tokens.
	SystemNamespace string
	// Namespaces, if any, are the only ones that are relayed, and Resources likewise.
	Namespaces, Resources []string
	// RelayAggregatedGroups are aggregated APIs that are held on nodes like any other, instead of being forwarded.
	RelayAggregatedGroups []string
	// Controllers switches the controllers: * for all, NAME for one, -NAME for all but one.
	Controllers []string
	// HostControllers are the host's own. No flag sets them.
	HostControllers []Controller
	// The timing of the election for the jobs that must run once.
	LeaderElectLeaseDuration, LeaderElectRenewDeadline, LeaderElectRetryPeriod time.Duration
	// DrainTime is the longest that Relay.Drain takes.
	DrainTime time.Duration
	// Pprof adds profiles to AdminListen.
	Pprof bool
	// InformerIdleTime is how long an informer outlives its last listener.
	InformerIdleTime time.Duration
	// NodeCertLifetime is that of a node's certificate. NodeCertGrace is how long after that the node still gets in.
	NodeCertLifetime, NodeCertGrace time.Duration
	// JoinCAFile, if set, has the CAs whose node certificates serve in place of a join token.
	JoinCAFile string
	// ServingAddresses are the addresses and ranges, besides loopback and link-local ones, that nodes may have serving certificates for.
	ServingAddresses []string
	// ServingSigner signs the nodes' serving certificates. Empty means kubernetes.io/kubelet-serving.
	ServingSigner string
	// ServingOmitLoopback keeps localhost and loopback addresses out of those certificates.
	ServingOmitLoopback bool
	// ReviewEachPod is for authorizers that tell one service account's pods apart.
	ReviewEachPod bool
	// KubeAPIQPS and KubeAPIBurst limit the cloud's own calls to the apiserver.
	KubeAPIQPS   float32
	KubeAPIBurst int
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{
		Listen: ":10010", AdminListen: "127.0.0.1:10011", SystemNamespace: "metarelay-system",
		InformerIdleTime: time.Minute, KubeAPIQPS: 200, KubeAPIBurst: 400,
		Controllers: []string{"*"}, DrainTime: 20 * time.Second, ServingSigner: certificatesv1.KubeletServingSignerName,
		LeaderElectLeaseDuration: 15 * time.Second, LeaderElectRenewDeadline: 10 * time.Second, LeaderElectRetryPeriod: 2 * time.Second,
		NodeCertLifetime: 90 * 24 * time.Hour, NodeCertGrace: 365 * 24 * time.Hour,
	}
}

// Validate names every mistake at once, as Register would.
func (c Config) Validate() error {
	_, err := c.check()
	return err
}

// settings is a Config that has been checked.
type settings struct {
	Config
	servingAddresses []netip.Prefix
	limits           reach.Limits
	controllers      *controllers.Registry
}

func (c Config) check() (*settings, error) {
	s := &settings{Config: c}
	names := controllers.Own()
	for _, own := range c.HostControllers {
		names = append(names, own.Name)
	}
	var badLimits, badControllers error
	s.limits, badLimits = reach.Parse(c.Namespaces, c.Resources, c.RelayAggregatedGroups)
	s.controllers, badControllers = controllers.New(names, c.Controllers)
	errs := []error{badLimits, badControllers, c.timing().Check(), serve.CheckAddress("--listen", c.Listen), serve.CheckAddress("--admin-listen", c.AdminListen)}
	for _, text := range c.ServingAddresses {
		prefix, err := netip.ParsePrefix(text)
		if address, single := netip.ParseAddr(text); single == nil {
			prefix = netip.PrefixFrom(address, address.BitLen())
		} else if err != nil {
			errs = append(errs, fmt.Errorf("--serving-addresses: %q is neither an IP address nor a range such as 192.0.2.0/24", text))
		}
		s.servingAddresses = append(s.servingAddresses, prefix)
	}
	s.ServingSigner = cmp.Or(c.ServingSigner, certificatesv1.KubeletServingSignerName)
	if domain, name, _ := strings.Cut(s.ServingSigner, "/"); len(validation.IsDNS1123Subdomain(domain))+len(validation.IsDNS1123Subdomain(name)) > 0 {
		errs = append(errs, fmt.Errorf("--serving-signer: %q is no signer's name, such as %s", c.ServingSigner, certificatesv1.KubeletServingSignerName))
	}
	if c.NodeCertLifetime < time.Second || c.NodeCertGrace < 0 {
		errs = append(errs, errors.New("--node-cert-lifetime must be at least 1s, and --node-cert-grace must not be negative"))
	}
	if c.ServiceAccount != "" {
		errs = append(errs, cluster.CheckServiceAccount(c.ServiceAccount))
	}
	if c.JoinCAFile != "" {
		_, err := authority.ReadJoinCAs(c.JoinCAFile)
		errs = append(errs, err)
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
	if c.DrainTime < 0 {
		errs = append(errs, errors.New("--drain-time must not be negative"))
	}
	if !(c.KubeAPIQPS > 0) || c.KubeAPIBurst < 1 {
		errs = append(errs, errors.New("--kube-api-qps and --kube-api-burst must be positive"))
	}
	return s, errors.Join(errs...)
}

func (c Config) timing() leader.Timing {
	return leader.Timing{LeaseDuration: c.LeaderElectLeaseDuration, RenewDeadline: c.LeaderElectRenewDeadline, RetryPeriod: c.LeaderElectRetryPeriod}
}

func (c Config) cluster() (*cluster.Cluster, error) {
	return cluster.Options{RESTConfig: c.RESTConfig, Kubeconfig: c.Kubeconfig, ServiceAccount: c.ServiceAccount, QPS: c.KubeAPIQPS, Burst: c.KubeAPIBurst}.Connect()
}

func (s *settings) needs() []rights.Need {
	return rights.Settings{SystemNamespace: s.SystemNamespace, ServingSigner: s.ServingSigner, Limits: s.limits, Controllers: s.controllers}.Needs()
}
