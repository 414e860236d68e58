// Package cloud adds metarelay's cloud side to a beehive host, such as CloudCore.
package cloud

import (
	"context"
	"net/http"

	"golang.org/x/sync/errgroup"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/certify"
	"github.com/metarelay/metarelay/cloud/internal/discovery"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/forward"
	"github.com/metarelay/metarelay/cloud/internal/hub"
	"github.com/metarelay/metarelay/internal/admin"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/messagelayer"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Relay is a registered cloud side.
type Relay struct{ layer *messagelayer.Layer }

// Wait blocks until the relay has stopped, because beehive was cancelled or with an error.
func (r *Relay) Wait() error { return r.layer.Wait() }

// Register checks the settings, opens the ports, loads or makes the CA, and
// registers the relay's modules. Call it before beehive starts. ctx bounds only this call.
func Register(ctx context.Context, config Config) (relay *Relay, err error) {
	servingAddresses, err := config.check()
	if err != nil {
		return nil, err
	}
	var ports serve.Listeners
	defer func() {
		if err != nil {
			ports.Close()
		}
	}()
	nodePort, err := ports.Open("--listen", config.Listen)
	if err != nil {
		return nil, err
	}
	adminPort, err := ports.Open("--admin-listen", config.AdminListen)
	if err != nil {
		return nil, err
	}
	kube, err := config.cluster()
	if err != nil {
		return nil, err
	}
	ca, err := authority.Open(ctx, kube, authority.Options{Namespace: config.SystemNamespace, NodeLifetime: config.NodeCertLifetime, NodeGrace: config.NodeCertGrace})
	if err != nil {
		return nil, err
	}

	registry := admin.NewRegistry()
	layer := messagelayer.New("metarelay-cloud")
	toHub := messagelayer.NewInbox[exchange.Delivery](layer, "hub")
	toController := messagelayer.NewInbox[exchange.Upstream](layer, "dynamiccontroller")
	center := dynamiccontroller.NewHandlerCenter(kube, toHub.Send, config.InformerIdleTime, registry)
	all := services{center: center, reviewer: access.NewReviewer(kube, center, ca.GrantKey), catalog: discovery.New(kube, toHub.Send)}
	all.certifier = certify.Certifier{Requests: kube.Typed.CertificatesV1().CertificateSigningRequests(), Allowed: servingAddresses}
	if all.forwarder, err = forward.New(kube.Config, center); err != nil {
		return nil, err
	}
	nodes, streams := hub.New(ca, toController, registry), exchange.New(toHub, all.serve)
	toHub.Serve(nodes.Deliver, func(ctx context.Context) error {
		klog.InfoS("Serving nodes", "address", nodePort.Addr().String(), "cluster", kube.Config.Host)
		jobs, ctx := errgroup.WithContext(ctx)
		jobs.Go(func() error { return ca.Run(ctx, nodes.Recheck) })
		jobs.Go(func() error { return nodes.Run(ctx, nodePort) })
		return jobs.Wait()
	})
	toController.Serve(streams.Handle, func(ctx context.Context) error {
		jobs, ctx := errgroup.WithContext(ctx)
		for _, run := range []func(context.Context) error{streams.Run, center.Run, all.catalog.Run, all.reviewer.Run} {
			jobs.Go(func() error { return run(ctx) })
		}
		jobs.Go(func() error {
			ready := []admin.Check{{Name: "apiserver", Probe: all.catalog.Reachable}}
			return serve.HTTP(ctx, &http.Server{Handler: admin.Handler(registry, nil, ready)}, adminPort)
		})
		return jobs.Wait()
	})
	return &Relay{layer}, layer.Register()
}

// services answer the streams that nodes open.
type services struct {
	center    *dynamiccontroller.HandlerCenter
	reviewer  *access.Reviewer
	catalog   *discovery.Catalog
	forwarder *forward.Forwarder
	certifier certify.Certifier
}

func (all services) serve(s *exchange.Stream, opening protocol.Frame) error {
	switch request := opening.(type) {
	case *protocol.Subscribe:
		scope, err := selector.Parse(request.Scope)
		if err != nil {
			return protocol.Unsupported.Because(err.Error())
		}
		if err := all.reviewer.Admit(s, request.Grant, scope); err != nil {
			return err
		}
		return all.center.Subscribe(s, request, scope)
	case *protocol.Review:
		return all.reviewer.Review(s, request)
	case *protocol.Hold:
		return all.reviewer.Hold(s, request)
	case *protocol.Request:
		return all.forwarder.Forward(s, request)
	case *protocol.Certify:
		return all.certifier.Certify(s, request)
	case *protocol.Discover:
		return all.catalog.Discover(s, request)
	}
	return protocol.Unsupported.Because("this cloud does not know the request: it may be older than the node")
}
