// Package status tells how the node is doing: to whoever asks on the node, to Prometheus, and to the cloud.
package status

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/hub"
	"github.com/metarelay/metarelay/edge/internal/serving"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/internal/version"
)

// Path is where the admin port serves the Report.
const Path = "/status"

// Report is the node's state. Its JSON is a public format.
type Report struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	Link    Link   `json:"link"`
	// Store says what is wrong with the data directory or its budgets, if anything is.
	Store string                `json:"storeProblem,omitempty"`
	Views []catalog.Description `json:"views"`
	// Usage and Settings are nil from an edge of the first release.
	Usage    *usage.Report `json:"usage,omitempty"`
	Settings *Settings     `json:"settings,omitempty"`
}

// Settings are those of the edge's that `check` goes by. None is a secret.
type Settings struct {
	Cloud []string `json:"cloud"`
	// DataDir is absolute.
	DataDir           string `json:"dataDir"`
	Listen            string `json:"listen"`
	InsecureListen    string `json:"insecureListen,omitempty"`
	LinkLocalAddress  string `json:"linkLocalAddress,omitempty"`
	KubeletKubeconfig string `json:"kubeletKubeconfig,omitempty"`
	JoinCertFile      string `json:"joinCertFile,omitempty"`
	CloudCAPin        string `json:"cloudCAPin,omitempty"`
}

// Link is the state of the link.
type Link struct {
	Up bool `json:"up"`
	// Address is the one in use, or else all that are tried.
	Address   string    `json:"address"`
	LastHeard time.Time `json:"lastHeard,omitzero"`
	Problem   string    `json:"problem,omitempty"`
	Advice    string    `json:"advice,omitempty"`
}

// Node is the parts that there is something to tell about.
type Node struct {
	Name      string
	Addresses []string
	Settings  Settings
	// LastOnline is when the node last heard from the cloud before it started.
	LastOnline time.Time
	Hub        *hub.Hub
	Uplink     *uplink.Uplink
	// Health says what is wrong with the data directory or its budgets.
	Health       func() error
	Views        *catalog.Catalog
	Certificates serving.Source
	Ledger       *usage.Ledger
}

// ServeHTTP answers callers on the node alone, as the views' names tell what its pods read.
func (n *Node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr) // the zero address is no local one
	own, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if !peer.Addr().IsLoopback() && peer.Addr() != own.AddrPort().Addr().Unmap() || serve.FromWebPage(r) {
		http.Error(w, "the status is shown on the node only", http.StatusForbidden)
		return
	}
	report := Report{Node: n.Name, Version: version.Get(), Link: n.link(), Views: n.Views.Describe(), Usage: new(n.Ledger.Report()), Settings: &n.Settings}
	if err := n.Health(); err != nil {
		report.Store = err.Error()
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(report) // the client has gone
}

func (n *Node) link() Link {
	state, _ := n.Uplink.State()
	if state.Online() {
		return Link{Up: true, Address: state.Address, LastHeard: time.Now()}
	}
	link := Link{
		Address: strings.Join(n.Addresses, ","), LastHeard: cmp.Or(state.Heard, n.LastOnline), Problem: cmp.Or(state.Problem, "the cloud has not answered"),
		Advice: "Check that metarelay-cloud runs, and that this node can reach the address: DNS, firewall, HTTPS_PROXY. The node keeps trying by itself.",
	}
	if state.Session == 0 && state.Problem == "" {
		link.Problem, link.Advice = "the node has just started, and is connecting", "Ask again in a moment."
	}
	if state.NameInUse {
		link.Advice = "This data directory is a copy of another machine's. Empty it, and join with another --node-name."
	}
	if state.Refused {
		link.Advice = fmt.Sprintf("Run `metarelay-cloud token create --node %s`, and put the token into the node's --token-file, or restart it with --token. "+
			"If the cause names --cloud-ca-pin, correct that and restart instead. If it names another machine, find that first, since the token shuts it out.", n.Name)
	}
	return link
}

// RegisterMetrics adds the state of the link and of the certificates.
func (n *Node) RegisterMetrics(registry prometheus.Registerer) {
	with := promauto.With(registry)
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "metarelay_edge_link_up", Help: "1 while the cloud answers."}, func() float64 {
		if n.Uplink.Online() {
			return 1
		}
		return 0
	})
	for certificate, expires := range map[string]func() time.Time{"node": n.Hub.Expires, "serving": n.Certificates.Expires} {
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "metarelay_edge_certificate_expiry_timestamp_seconds", ConstLabels: prometheus.Labels{"certificate": certificate},
			Help: "When the certificate for the link, and the serving certificate, expire. 0 while there is none, or only a self-signed one.",
		}, func() float64 { return float64(max(expires().Unix(), 0)) })
	}
}
