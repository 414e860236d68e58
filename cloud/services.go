package cloud

import (
	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/certify"
	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/discovery"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/forward"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// services answer the streams that nodes open.
type services struct {
	controllers *controllers.Registry
	center      *dynamiccontroller.HandlerCenter
	reviewer    *access.Reviewer
	catalog     *discovery.Catalog
	forwarder   *forward.Forwarder
	certifier   *certify.Certifier
	signer      *certify.Signer
}

func (all *services) serve(s *exchange.Stream, opening protocol.Frame) error {
	switch request := opening.(type) {
	case *protocol.Subscribe:
		scope, err := all.admit(s, request.Scope, request.Grant)
		if err != nil {
			return err
		}
		return all.center.Subscribe(s, request, scope)
	case *protocol.Confirm:
		scope, err := all.admit(s, request.Scope, request.Grant)
		if err != nil {
			return err
		}
		return all.center.Confirm(s, scope)
	case *protocol.Review:
		return all.reviewer.Review(s, request)
	case *protocol.Hold:
		return all.reviewer.Hold(s, request)
	case *protocol.Request:
		if err := all.controllers.Off(controllers.Forwarding); err != nil {
			return err
		}
		return all.forwarder.Forward(s, request)
	case *protocol.Channel:
		if err := all.controllers.Off(controllers.Forwarding); err != nil {
			return err
		}
		return all.forwarder.Channel(s, request)
	case *protocol.Certify:
		if err := all.controllers.Off(controllers.ServingCertificates); err != nil {
			return err
		}
		return all.certifier.Certify(s, request)
	case *protocol.Trust:
		roots, err := all.signer.Roots()
		if err == nil {
			s.Send(roots)
		}
		return err
	case *protocol.Discover:
		return all.catalog.Discover(s, request)
	}
	return protocol.Unsupported.Because("this cloud does not know the request: it may be older than the node")
}

// admit returns the scope if the node may have a view of it.
func (all *services) admit(s *exchange.Stream, asked protocol.Scope, grant []byte) (*selector.Selector, error) {
	if err := all.controllers.Off(controllers.Views); err != nil {
		return nil, err
	}
	scope, err := selector.Parse(asked)
	if err != nil {
		return nil, protocol.Unsupported.Because(err.Error())
	}
	return scope, all.reviewer.Admit(s, grant, scope)
}
