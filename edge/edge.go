// Package edge adds metarelay's node side to a beehive host, such as EdgeCore.
package edge

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/bypass"
	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/discovery"
	"github.com/metarelay/metarelay/edge/internal/hub"
	"github.com/metarelay/metarelay/edge/internal/linklocal"
	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/metaserver"
	"github.com/metarelay/metarelay/edge/internal/openapi"
	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/status"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/internal/admin"
	"github.com/metarelay/metarelay/internal/machine"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/messagelayer"
)

// Relay is a registered node side.
type Relay struct {
	layer *messagelayer.Layer
	hub   *hub.Hub
}

// Wait blocks until the relay has stopped, because beehive was cancelled or with an error.
func (r *Relay) Wait() error { return r.layer.Wait() }

// Register checks the settings, opens the data directory and the ports, and
// registers the relay's modules. Call it before beehive starts. It needs no cloud.
func Register(config Config) (*Relay, error) {
	checked, err := config.check()
	if err != nil {
		return nil, err
	}
	on := machine.For(config.Listen)
	n := &node{
		settings: checked, machine: on, ports: serve.Listeners{Listen: on.Listen},
		registry: admin.NewRegistry("metarelay_edge"), Relay: &Relay{layer: messagelayer.New("metarelay-edge" + on.LayerSuffix)},
	}
	if err = n.open(); err == nil {
		err = n.assemble()
	}
	if err == nil {
		err = on.Register(n.layer)
	}
	if err != nil {
		n.close()
		return nil, err
	}
	return n.Relay, nil
}

// node is the parts of one node.
type node struct {
	*settings
	machine  machine.Machine
	registry *prometheus.Registry
	*Relay

	dir                                       *datadir.Dir
	store                                     *store.Store
	memory                                    *memory.Budget
	ports                                     serve.Listeners
	securePort, podPort, plainPort, adminPort net.Listener
	// served are the addresses of the HTTPS endpoint.
	served []net.IP
}

func (n *node) open() (err error) {
	var key seal.Key
	if n.EncryptionKeyFile != "" {
		if key, err = seal.ReadKey(n.EncryptionKeyFile); err != nil {
			return fmt.Errorf("--encryption-key-file: %w", err)
		}
	}
	if n.dir, err = datadir.Open(n.DataDir, key); err != nil {
		return err
	}
	if n.NodeName == "" {
		if n.NodeName, err = n.sources().NodeName(n.dir); err != nil {
			return err
		}
	}
	if n.securePort, err = n.ports.Open("--listen", n.Listen); err != nil {
		return err
	}
	if err := n.openPodPort(); err != nil {
		return err
	}
	if n.plainPort, err = n.ports.Open("--insecure-listen", n.InsecureListen); err != nil {
		return err
	}
	if n.adminPort, err = n.ports.Open("--admin-listen", n.AdminListen); err != nil {
		return err
	}
	n.memory = memory.NewBudget(n.MemoryBudget)
	n.store, err = store.Open(store.Options{
		Path: n.dir.Path("metarelay.db"), Key: key, Budget: n.DiskBudget, Memory: n.memory, Registry: n.registry, Committed: n.machine.Committed,
	})
	if err != nil {
		return err
	}
	// Only now is it certain that the key is the right one.
	return n.dir.EncryptSecrets()
}

// lastOnline is when, by the node's clock, a stored view was last current.
func (n *node) lastOnline() (last time.Time) {
	for _, v := range n.store.Views.All() {
		if currentAt := v.Record().CurrentAt; currentAt.After(last) {
			last = currentAt
		}
	}
	return last
}

func (n *node) openPodPort() (err error) {
	bound, _ := n.securePort.Addr().(*net.TCPAddr)
	if n.served = []net.IP{bound.IP}; n.LinkLocalAddress == "" {
		return nil
	}
	ip := net.ParseIP(n.LinkLocalAddress)
	if err := linklocal.Add(ip); err != nil {
		return fmt.Errorf("--link-local-address: %w", err)
	}
	if n.served = append(n.served, ip); !bound.IP.IsUnspecified() {
		n.podPort, err = n.ports.Open("--link-local-address", (&net.TCPAddr{IP: ip, Port: bound.Port}).String())
	}
	return err
}

func (n *node) close() {
	n.ports.Close()
	if n.store != nil {
		n.store.Close()
	}
	if n.dir != nil {
		n.dir.Close()
	}
}

// tracer returns what has a part in each attempt to connect. Only a node that has let the edge change its network gets the bypass.
func (n *node) tracer(k *kubelet) func(context.Context, string) context.Context {
	if n.LinkLocalAddress == "" {
		return nil
	}
	bypasses := map[string]*bypass.Bypass{}
	for _, address := range n.addresses {
		bypasses[address] = bypass.New()
	}
	return func(ctx context.Context, address string) context.Context {
		return bypasses[address].Trace(k.trace(ctx))
	}
}

func (n *node) assemble() error {
	toHub := messagelayer.NewInbox[uplink.Outbound](n.layer, "hub")
	toMetaserver := messagelayer.NewInbox[uplink.Inbound](n.layer, "metaserver")
	office := post.NewOffice()
	for _, m := range n.Modules {
		office.Handle(m.Name, func(ctx context.Context, _ string, content []byte) { m.Handle(ctx, n.Relay, content) })
	}
	up := uplink.New(toHub.Send)
	k, err := n.loadKubelet(up)
	if err != nil {
		return err
	}
	var access *access
	meter := &usage.Meter{}
	ledger := usage.Load(n.dir, meter, func() (time.Time, bool) { return access.contact.Now(), access.contact.Sure() })
	link, err := hub.New(hub.Options{
		Addresses: n.addresses, NodeName: n.NodeName, Dir: n.dir, Credentials: n.sources().Credentials, Deliver: toMetaserver.Send, Office: office, Registry: n.registry,
		Dial: meter.Through(n.machine.Dial), Trace: n.tracer(k), HasViews: len(n.store.Views.All()) > 0,
		Carried: func(session, stream uint64, bytes int) { ledger.Charge(up.AccountOf(session, stream), bytes) },
	})
	if err != nil {
		return err
	}
	n.hub = link
	certificates, err := n.loadCertificates(up)
	if err != nil {
		return err
	}
	lastOnline := n.lastOnline()
	documents := discovery.New(n.store, up, lastOnline)
	access, err = n.loadAccess(up, documents, lastOnline, k)
	if err != nil {
		return err
	}
	views := catalog.New(catalog.Options{
		Store: n.store, Memory: n.memory, Uplink: up, Grants: access.authz.Grants(), AsNode: access.gate.AsNode, Held: n.held, Essential: access.essential,
		IdleTime: n.ViewIdleTime, ResyncPeriod: n.ResyncPeriod, RefreshBudget: n.RefreshBudget,
		MaxViews: n.MaxViews, MaxViewsPerCaller: n.MaxViewsPerCaller, Registry: n.registry,
	})
	access.views = views
	router := &source.Router{
		Local: source.NewLocal(views, n.store, n.memory, n.registry), Upstream: source.NewUpstream(up, views, access.authn.UserOf),
		Views: views, Uplink: up, ConsistentReads: n.ConsistentReads,
	}
	// They are one check, which probes exclude by its name: a restart mends none of them.
	health := func() error { return errors.Join(n.store.Health(), link.Health(), views.Health()) }
	api := metaserver.New(metaserver.Options{
		Source: router, Upstream: router.Upstream, Views: views, Memory: n.memory, Gate: access.gate,
		Discovery: documents, OpenAPI: openapi.New(n.dir), Uplink: up, LastOnline: lastOnline, Kubelet: k.connect(n.NodeName, access, router),
		MaxWatches: n.MaxWatches, MaxWatchesPerCaller: n.MaxWatchesPerCaller, Registry: n.registry,
	})
	secure := func(port net.Listener) serve.Job {
		server := &http.Server{Handler: api.Secure(), MaxHeaderBytes: metaserver.MaxHeaderBytes, TLSConfig: tlsConfig(certificates, k)}
		return serve.On(serve.Gathering(k.sorting(port), server))
	}
	plain := &http.Server{Handler: api.Plain(), MaxHeaderBytes: metaserver.MaxHeaderBytes}
	report := &status.Node{
		Name: n.NodeName, Addresses: n.addresses, Settings: n.shown(), LastOnline: lastOnline, Hub: link, Uplink: up, Health: health, Views: views, Certificates: certificates, Ledger: ledger,
	}
	report.RegisterMetrics(n.registry)
	pages := admin.Handler(admin.Options{
		Registry: n.registry, Pprof: n.Pprof,
		Healthy: []admin.Check{{Name: "store", Probe: health}}, Ready: []admin.Check{{Name: "joined", Probe: link.Joined}},
	})
	pages.Handle("GET "+status.Path, report)
	toHub.Serve(link.Handle, link.Run)
	toMetaserver.Serve(up.Handle, func(ctx context.Context) error {
		defer n.close()
		klog.InfoS("Serving the Kubernetes API", "address", n.securePort.Addr().String(), "views", views.Count())
		return serve.All(ctx, n.store.Run, documents.Run, access.run, views.Run, office.Run, report.Run, ledger.Run, certificates.Run, k.run,
			secure(n.securePort), secure(n.podPort), serve.On(n.plainPort, plain), serve.On(n.adminPort, &http.Server{Handler: pages}))
	})
	return nil
}
