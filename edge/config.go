package edge

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"regexp"
	"time"

	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/metaserver"
	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/internal/endpoint"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// mostViews leaves the link streams for everything else.
	mostViews   = 3000
	leastMemory = 1 << 20
)

// Config is the node's settings. Start from DefaultConfig. Each field is the flag
// of the same name; docs/configuration.md describes them.
type Config struct {
	// Cloud lists the cloud's addresses, which are tried in turn.
	Cloud []string
	// NodeName may be empty beside JoinCertFile, which then names the node.
	NodeName string
	// Token, or the content of TokenFile, is used only while the node has no identity that the cloud takes.
	Token, TokenFile string
	// JoinCertFile is a certificate of the node's, KubeEdge's or a kubelet's, that serves likewise. JoinKeyFile may be empty if it has the key too.
	JoinCertFile, JoinKeyFile string
	// CloudCAPin names the cloud that the node joins with that certificate.
	CloudCAPin string
	DataDir    string
	// Listen is the HTTPS endpoint. InsecureListen and AdminListen may be empty, which turns them off.
	Listen, InsecureListen, AdminListen string

	// TLSCertFile and TLSPrivateKeyFile, if set, are served in place of a certificate from the cluster's signer.
	TLSCertFile, TLSPrivateKeyFile string

	// LinkLocalAddress, if set, is added to the node and served on, at Listen's port.
	LinkLocalAddress string
	// KubeletKubeconfig, if set, is the file to write for a kubelet, and turns the overlays on. It needs LinkLocalAddress.
	KubeletKubeconfig string

	// Views are API paths, with selectors, that are always held.
	Views        []string
	ViewIdleTime time.Duration
	ResyncPeriod time.Duration
	// DiskBudget is in bytes of objects' JSON.
	DiskBudget int64
	// MemoryBudget is in bytes, and RefreshBudget in bytes on the link a day. For both, 0 means the default.
	MemoryBudget, RefreshBudget int64
	// EncryptionKeyFile, if set, has the key that the data directory is encrypted with.
	EncryptionKeyFile string

	ConsistentReads   bool
	OfflineTokenGrace time.Duration

	MaxViews, MaxViewsPerCaller     int
	MaxWatches, MaxWatchesPerCaller int

	// Pprof adds profiles to AdminListen.
	Pprof bool
	// Modules are the host's own. No flag sets them.
	Modules []Module
}

// DefaultConfig returns the defaults.
func DefaultConfig() Config {
	return Config{
		DataDir: "/var/lib/metarelay", Listen: "127.0.0.1:10551", AdminListen: "127.0.0.1:10552",
		ViewIdleTime: 5 * time.Minute, ResyncPeriod: time.Hour, DiskBudget: 512 << 20, OfflineTokenGrace: 30 * 24 * time.Hour,
		MemoryBudget: 64 << 20, RefreshBudget: 4 << 20,
		MaxViews: 1024, MaxViewsPerCaller: 512, MaxWatches: 8192, MaxWatchesPerCaller: 2048,
	}
}

// settings is a Config that has been checked.
type settings struct {
	Config
	addresses []string
	held      []*selector.Selector
}

// Validate names every mistake at once, as Register would.
func (c Config) Validate() error {
	_, err := c.check()
	return err
}

func (c Config) check() (*settings, error) {
	c.MemoryBudget = cmp.Or(c.MemoryBudget, DefaultConfig().MemoryBudget)
	c.RefreshBudget = cmp.Or(c.RefreshBudget, DefaultConfig().RefreshBudget)
	s := &settings{Config: c}
	errs := []error{checkModules(c.Modules), serve.CheckAddress("--listen", c.Listen), serve.CheckAddress("--admin-listen", c.AdminListen)}
	fail := func(format string, args ...any) { errs = append(errs, fmt.Errorf(format, args...)) }
	if len(c.Cloud) == 0 {
		fail("--cloud is required: the address of metarelay-cloud")
	}
	for _, text := range c.Cloud {
		address, err := endpoint.Parse(text)
		if s.addresses = append(s.addresses, address); err != nil {
			fail("--cloud: %q: %w", text, err)
		}
	}
	errs = append(errs, c.checkIdentity()...)
	if (c.TLSCertFile == "") != (c.TLSPrivateKeyFile == "") {
		fail("--tls-cert-file and --tls-private-key-file need each other")
	}
	if c.DataDir == "" || c.Listen == "" {
		fail("--data-dir and --listen must not be empty")
	}
	if host, _, _ := net.SplitHostPort(c.InsecureListen); c.InsecureListen != "" && host != "localhost" && !net.ParseIP(host).IsLoopback() {
		fail("--insecure-listen: %q is not a loopback address and port: that endpoint asks for no credential", c.InsecureListen)
	}
	if ip := net.ParseIP(c.LinkLocalAddress); c.LinkLocalAddress != "" && (ip.To4() == nil || !ip.IsLinkLocalUnicast()) {
		fail("--link-local-address: %q is not an address in 169.254.0.0/16", c.LinkLocalAddress)
	}
	if c.KubeletKubeconfig != "" && c.LinkLocalAddress == "" {
		fail("--kubelet-kubeconfig needs --link-local-address, at which pods will reach the edge")
	}
	for _, uri := range c.Views {
		scope, err := metaserver.ScopeOf(uri)
		if s.held = append(s.held, scope); err != nil {
			fail("--view: %q: %w", uri, err)
		}
	}
	for _, positive := range []struct {
		flag  string
		value int64
	}{
		{"view-idle-time", int64(c.ViewIdleTime)}, {"resync-period", int64(c.ResyncPeriod)}, {"disk-budget", c.DiskBudget}, {"refresh-budget", c.RefreshBudget},
		{"max-views", int64(c.MaxViews)}, {"max-views-per-caller", int64(c.MaxViewsPerCaller)},
		{"max-watches", int64(c.MaxWatches)}, {"max-watches-per-caller", int64(c.MaxWatchesPerCaller)},
	} {
		if positive.value <= 0 {
			fail("--%s must be positive", positive.flag)
		}
	}
	if c.MemoryBudget < leastMemory {
		fail("--memory-budget must be at least 1Mi")
	}
	if c.MaxViews > mostViews {
		fail("--max-views must be at most %d", mostViews)
	}
	if c.OfflineTokenGrace < 0 {
		fail("--offline-token-grace must not be negative")
	}
	return s, errors.Join(errs...)
}

var pinPattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

func (c Config) checkIdentity() (errs []error) {
	if c.NodeName == "" && c.JoinCertFile == "" {
		errs = append(errs, errors.New("--node-name is required, unless --join-cert-file names the node"))
	}
	if err := protocol.CheckNodeName(c.NodeName); c.NodeName != "" && err != nil {
		errs = append(errs, fmt.Errorf("--node-name: %w", err))
	}
	if c.Token != "" && c.TokenFile != "" {
		errs = append(errs, errors.New("--token and --token-file exclude each other"))
	}
	if c.JoinCertFile == "" && c.JoinKeyFile+c.CloudCAPin != "" {
		errs = append(errs, errors.New("--join-key-file and --cloud-ca-pin need --join-cert-file"))
	}
	if c.JoinCertFile != "" && !pinPattern.MatchString(c.CloudCAPin) {
		errs = append(errs, errors.New("--join-cert-file needs --cloud-ca-pin, with the 64 lower-case hex digits that `metarelay-cloud ca pin` prints"))
	}
	return errs
}

func (c Config) sources() identity.Sources {
	return identity.Sources{Token: c.Token, TokenFile: c.TokenFile, CertFile: c.JoinCertFile, KeyFile: c.JoinKeyFile, Pin: c.CloudCAPin}
}

func (c Config) shown() status.Settings {
	dataDir, _ := filepath.Abs(c.DataDir) // the directory has been opened
	return status.Settings{
		Cloud: c.Cloud, DataDir: dataDir, Listen: c.Listen, InsecureListen: c.InsecureListen, LinkLocalAddress: c.LinkLocalAddress,
		KubeletKubeconfig: c.KubeletKubeconfig, JoinCertFile: c.JoinCertFile, CloudCAPin: c.CloudCAPin,
	}
}
