// Package cloud adds metarelay's cloud side to a beehive host, such as CloudCore.
// It defines no flags, handles no signals, and keeps its metrics to itself.
package cloud

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/asnode"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/certify"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/discovery"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/forward"
	"github.com/metarelay/metarelay/cloud/internal/hub"
	"github.com/metarelay/metarelay/cloud/internal/leader"
	"github.com/metarelay/metarelay/cloud/internal/rights"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/admin"
	"github.com/metarelay/metarelay/internal/machine"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/messagelayer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Relay is a registered cloud side.
type Relay struct {
	layer     *messagelayer.Layer
	hub       *hub.Hub
	drainTime time.Duration
}

// Wait blocks until the relay has stopped, because beehive was cancelled or with an error.
func (r *Relay) Wait() error { return r.layer.Wait() }

// Drain turns the replica unready and lets its nodes go gradually, within
// Config.DrainTime. A host may call it before it cancels beehive.
func (r *Relay) Drain(ctx context.Context) { r.hub.Drain(ctx, r.drainTime) }

// Shutdown drains the relay, stops it and frees its Leases, and leaves beehive running.
// It is for a host that exits as soon as beehive is cancelled, as CloudCore does.
func (r *Relay) Shutdown(ctx context.Context) error {
	r.Drain(ctx)
	return r.layer.Stop()
}

// Register checks the settings, opens the ports, loads or makes the CA, and
// registers the relay's modules. Call it before beehive starts. ctx bounds only this call.
func Register(ctx context.Context, config Config) (*Relay, error) {
	checked, err := config.check()
	if err != nil {
		return nil, err
	}
	cluster.AllowQuiet()
	host, _ := os.Hostname() // the rest of the name makes it unique
	on := machine.For(config.Listen)
	r := &replica{
		settings: checked, name: host + "_" + strings.ToLower(rand.Text()[:6]),
		registry: admin.NewRegistry("metarelay_cloud"), layer: messagelayer.New("metarelay-cloud" + on.LayerSuffix), office: post.NewOffice(),
		ports: serve.Listeners{Listen: on.Listen},
	}
	if err = r.open(ctx); err == nil {
		err = r.assemble()
	}
	if err == nil {
		err = on.Register(r.layer)
	}
	if err != nil {
		r.ports.Close()
		return nil, err
	}
	return &Relay{r.layer, r.hub, config.DrainTime}, nil
}

// replica is the parts of one cloud process.
type replica struct {
	*settings
	name     string
	registry *prometheus.Registry
	layer    *messagelayer.Layer
	office   *post.Office

	ports               serve.Listeners
	nodePort, adminPort net.Listener
	kube                *cluster.Cluster
	authority           *authority.Authority
	signer              *certify.Signer
	hub                 *hub.Hub
}

func (r *replica) open(ctx context.Context) (err error) {
	if r.nodePort, err = r.ports.Open("--listen", r.Listen); err != nil {
		return err
	}
	if r.adminPort, err = r.ports.Open("--admin-listen", r.AdminListen); err != nil {
		return err
	}
	if r.kube, err = r.cluster(); err != nil {
		return err
	}
	r.authority, err = authority.Open(ctx, r.kube, authority.Options{
		Namespace: r.SystemNamespace, NodeLifetime: r.NodeCertLifetime, NodeGrace: r.NodeCertGrace, JoinCAFile: r.JoinCAFile,
	})
	if apierrors.IsForbidden(err) {
		unmet, _ := rights.Unmet(ctx, r.kube, r.needs()) // the first error stands without it
		return errors.Join(err, rights.AsError(unmet))
	}
	return err
}

func (r *replica) assemble() (err error) {
	toHub := messagelayer.NewInbox[exchange.Delivery](r.layer, "hub")
	toController := messagelayer.NewInbox[exchange.Upstream](r.layer, "dynamiccontroller")
	topology := sites.New(r.kube, r.limits)
	center := dynamiccontroller.NewHandlerCenter(r.kube, r.limits, topology, toHub.Send, r.InformerIdleTime, r.registry)
	reviewer := access.NewReviewer(access.Options{Cluster: r.kube, Center: center, Key: r.authority.GrantKey, EachPod: r.ReviewEachPod, Registry: r.registry})
	r.signer = &certify.Signer{Cluster: r.kube, Namespace: r.SystemNamespace, Name: r.ServingSigner, OmitLoopback: r.ServingOmitLoopback, RelayCA: r.authority.Pin}
	all := &services{
		controllers: r.controllers, center: center, reviewer: reviewer, catalog: discovery.New(r.kube, toHub.Send),
		certifier: certify.New(r.signer, r.servingAddresses), signer: r.signer,
	}
	nodes := asnode.New(r.kube, r.SystemNamespace)
	if all.forwarder, err = forward.New(r.kube.Config, r.limits, center, all.catalog, nodes, topology); err != nil {
		return err
	}
	refused := exchange.CountRefusals(r.registry)
	streams := exchange.New(toHub.Send, all.serve, refused)
	permissions := rights.NewMonitor(r.kube, r.needs())
	r.hub = hub.New(hub.Options{
		Authority: r.authority, Controller: toController, Office: r.office, Greeting: r.notices,
		Signature: all.reviewer.Signature, Able: permissions.Essential, Refused: refused, Registry: r.registry,
	})
	r.addControllers()
	election := leader.Election{Timing: r.timing(), Leases: r.kube.Leases, Namespace: r.SystemNamespace, Identity: r.name}
	status := &http.Server{Handler: admin.Handler(admin.Options{
		Registry: r.registry, Pprof: r.Pprof,
		Ready: []admin.Check{
			{Name: "apiserver", Probe: all.catalog.Reachable}, {Name: "secrets", Probe: r.authority.Synced}, {Name: "shutdown", Probe: r.hub.Admitting},
			{Name: "permissions", Probe: permissions.Essential}, {Name: "further-permissions", Probe: permissions.Others, Warns: true},
			{Name: "join-ca", Probe: r.authority.JoinCAsReadable, Warns: true},
		},
	})}

	announce := func() {
		for _, notice := range r.notices() {
			toHub.Send(exchange.Delivery{Everyone: true, Frame: protocol.Encode(notice)})
		}
	}
	toHub.Serve(r.hub.Deliver, func(ctx context.Context) error {
		klog.InfoS("Serving nodes", "address", r.nodePort.Addr().String(), "cluster", r.kube.Config.Host, "replica", r.name)
		return serve.All(ctx,
			func(ctx context.Context) error { return r.authority.Run(ctx, r.hub.Recheck) },
			func(ctx context.Context) error { return r.kube.Monitor(ctx, announce) },
			func(ctx context.Context) error { return r.signer.Run(ctx, announce) },
			func(ctx context.Context) error { return r.hub.Run(ctx, r.nodePort) })
	})
	toController.Serve(streams.Handle, func(ctx context.Context) error {
		return serve.All(ctx, streams.Run, center.Run, topology.Run, all.catalog.Run, all.reviewer.Run, nodes.Run, r.office.Run, permissions.Run, serve.On(r.adminPort, status),
			func(ctx context.Context) error { return r.controllers.Run(ctx, election, r.registry) })
	})
	return nil
}

// notices are what every node is told on each connection, and after each change.
func (r *replica) notices() []protocol.Frame {
	return []protocol.Frame{&protocol.ClusterState{Down: r.kube.Down(), Time: time.Now().UnixMilli()}, r.signer.Notice()}
}
