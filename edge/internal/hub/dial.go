package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/internal/endpoint"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// refusedError is the cloud's final word on a token or a certificate.
type refusedError string

func (e refusedError) Error() string { return string(e) }

// nameInUseError is the cloud's word that another machine is linked under this node's identity.
type nameInUseError string

func (e nameInUseError) Error() string { return string(e) }

func nameInUse(err error) bool {
	_, is := errors.AsType[nameInUseError](err)
	return is
}

// Refused says whether an error is the final word of a cloud, or shows the server to be another.
func Refused(err error) bool {
	_, is := errors.AsType[refusedError](err)
	return is || errors.Is(err, endpoint.ErrOtherCloud)
}

// Dialer opens a TCP connection.
type Dialer func(ctx context.Context, network, address string) (net.Conn, error)

// newClient returns a client that talks only to the pinned cloud, by any name or address.
func (d Dialer) newClient(address, pin string, certificates ...tls.Certificate) *http.Client {
	transport := &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: d, DisableKeepAlives: true, DisableCompression: true,
		TLSClientConfig: endpoint.TLSConfig(pin, certificates...),
	}
	if proxy, _ := transport.Proxy(&http.Request{URL: &url.URL{Scheme: "https", Host: address}}); proxy != nil && proxy.Scheme == "https" {
		// The proxy's own certificate is checked in the usual way. The heartbeats make TCP's keep-alives a waste.
		transport.DialTLSContext = (&tls.Dialer{NetDialer: &net.Dialer{KeepAlive: -1}}).DialContext
	}
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// connection is a WebSocket to a cloud, and what that cloud can do.
type connection struct {
	ws      *websocket.Conn
	tunnels bool
}

func (h *Hub) dial(ctx context.Context, address string) (*connection, error) {
	node := h.node.Load()
	ws, response, err := websocket.Dial(ctx, "wss://"+address+protocol.LinkPath, &websocket.DialOptions{ //nolint:bodyclose // Dial closes it
		HTTPClient: h.options.Dial.newClient(address, protocol.Pin(node.CA), node.Certificate), Subprotocols: []string{protocol.Subprotocol},
		HTTPHeader: http.Header{protocol.InstanceHeader: {h.instance}},
	})
	if err != nil && response != nil {
		return nil, answerError(response)
	}
	if err != nil {
		return nil, plainCause(err)
	}
	features := header.List(response.Header, protocol.FeaturesHeader)
	return &connection{ws: ws, tunnels: slices.Contains(features, protocol.FeatureTunnels)}, nil
}

func answerError(response *http.Response) error {
	body, _ := io.ReadAll(io.LimitReader(response.Body, 1024)) // the status says enough without it
	text := command.Printable(string(body))
	switch response.StatusCode {
	case http.StatusUnauthorized:
		return refusedError(text)
	case http.StatusConflict:
		return nameInUseError(text)
	}
	return fmt.Errorf("the cloud answered %d: %s", response.StatusCode, text)
}

// plainCause drops the wrappers that only repeat the address.
func plainCause(err error) error {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err
	}
	return err
}
