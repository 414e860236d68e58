// Package cluster owns the cloud's own connection to the apiserver.
package cluster

import (
	"context"
	"fmt"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"
)

// Timeout bounds a short call, so that a node hears of a hung apiserver before its caller gives up.
const Timeout = 8 * time.Second

// leaseRate, per second, is far above what the election and one Lease of its own take.
const leaseRate = 20

// Cluster holds clients that share one connection and one rate limit.
type Cluster struct {
	Config  *rest.Config
	Typed   kubernetes.Interface
	Dynamic dynamic.Interface
	// Leases has a rate limit of its own, so that a busy replica still renews its Leases in time.
	Leases coordinationv1.LeasesGetter

	prober       prober
	startup      startup
	reachability reachability
}

// Options say which cluster to call, as whom, and how often.
type Options struct {
	// RESTConfig, if set, is used instead of Kubeconfig.
	RESTConfig *rest.Config
	Kubeconfig string
	// ServiceAccount, if set, is the NAMESPACE/NAME to call as.
	ServiceAccount string
	QPS            float32
	Burst          int
}

// Connect makes the clients without calling the cluster.
func (o Options) Connect() (c *Cluster, err error) {
	config := o.RESTConfig
	if config == nil {
		config, err = loadConfig(o.Kubeconfig)
	}
	if err == nil && o.ServiceAccount != "" {
		config, err = asServiceAccount(config, o.ServiceAccount)
	}
	if err != nil {
		return nil, err
	}
	return New(config, o.QPS, o.Burst)
}

// loadConfig finds the cluster as kubectl does, and in a pod as pods do.
func loadConfig(kubeconfig string) (*rest.Config, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, nil).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, fmt.Errorf("no cluster is configured: pass --kubeconfig, set %s, or run in a pod", clientcmd.RecommendedConfigPathEnvVar)
	}
	if err != nil {
		return nil, fmt.Errorf("reading the kubeconfig: %w", err)
	}
	return config, nil
}

// New is Connect for a configuration that is complete.
func New(config *rest.Config, qps float32, burst int) (*Cluster, error) {
	c := &Cluster{Config: rest.CopyConfig(config)}
	c.Config.UserAgent = "metarelay-cloud"
	c.Config.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(qps, burst)
	c.Config.WarningHandler = rest.NoWarnings{}
	c.Config.Timeout = 0 // it would cut watches short
	c.Config.DisableCompression = true
	client, err := rest.HTTPClientFor(c.Config)
	if err != nil {
		return nil, fmt.Errorf("using the kubeconfig: %w", err)
	}
	c.prober.client = client
	if c.prober.base, _, err = rest.DefaultServerUrlFor(c.Config); err != nil {
		return nil, fmt.Errorf("using the kubeconfig: %w", err)
	}
	if c.Typed, err = kubernetes.NewForConfigAndClient(c.Config, client); err != nil {
		return nil, err
	}
	steady := rest.CopyConfig(c.Config)
	steady.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(leaseRate, leaseRate)
	if c.Leases, err = coordinationv1.NewForConfigAndClient(steady, client); err != nil {
		return nil, err
	}
	c.Dynamic, err = dynamic.NewForConfigAndClient(c.Config, client)
	return c, err
}

// Quiet stops client-go from logging. At high verbosity it logs bodies, which may have
// a token or a Secret, and it logs an error for an answer that a stop cuts short.
func Quiet(ctx context.Context) context.Context { return klog.NewContext(ctx, klog.Logger{}) }

// AllowQuiet turns klog's contextual logging on, without which Quiet does nothing. Hosts that call component-base's InitLogs have turned it off.
func AllowQuiet() {
	if ctx := context.Background(); Quiet(ctx) == ctx {
		klog.EnableContextualLogging(true)
	}
}
