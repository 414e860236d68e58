package edge

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/metarelay/metarelay/edge/internal/metaserver"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	defaultCloudPort = "10010"
	// mostViews leaves the link streams for everything else.
	mostViews   = 3000
	leastMemory = 1 << 20
)

// Config is the node's settings. Start from DefaultConfig. Each field is the flag
// of the same name; docs/configuration.md describes them.
type Config struct {
	// Cloud lists the cloud's addresses, which are tried in turn.
	Cloud    []string
	NodeName string
	// Token, or the content of TokenFile, is used only while the node has no identity that the cloud takes.
	Token, TokenFile string
	DataDir          string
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
		address, err := cloudAddress(text)
		if s.addresses = append(s.addresses, address); err != nil {
			fail("--cloud: %q: %w", text, err)
		}
	}
	if c.NodeName == "" {
		fail("--node-name is required")
	} else if err := protocol.CheckNodeName(c.NodeName); err != nil {
		fail("--node-name: %w", err)
	}
	if c.Token != "" && c.TokenFile != "" {
		fail("--token and --token-file exclude each other")
	}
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

// cloudAddress takes a host with or without scheme and port, and returns host and port.
func cloudAddress(text string) (string, error) {
	text = strings.TrimSpace(text)
	if ip, err := netip.ParseAddr(text); err == nil {
		return net.JoinHostPort(ip.String(), defaultCloudPort), nil
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Hostname() == "" || u.User != nil || strings.Trim(u.Path, "/") != "" || u.RawQuery != "":
		return "", errors.New("expected HOST or HOST:PORT")
	case u.Scheme != "https" && u.Scheme != "wss":
		return "", errors.New("the link is always encrypted: use https://, wss:// or no scheme")
	case u.Port() == "":
		return net.JoinHostPort(u.Hostname(), defaultCloudPort), nil
	}
	if port, err := strconv.ParseUint(u.Port(), 10, 16); err != nil || port == 0 {
		return "", errors.New("the port must be between 1 and 65535")
	}
	return u.Host, nil
}

// joinToken reads the file anew each time, so that a new token needs no restart.
func (c Config) joinToken() (protocol.JoinToken, error) {
	switch {
	case c.TokenFile != "":
		text, err := command.ReadSmallFile(c.TokenFile)
		if err != nil {
			return protocol.JoinToken{}, fmt.Errorf("--token-file: %w", err)
		}
		return protocol.ParseJoinToken(string(text))
	case c.Token == "":
		return protocol.JoinToken{}, errors.New("pass --token or --token-file, with a token from `metarelay-cloud token create`")
	}
	return protocol.ParseJoinToken(c.Token)
}
