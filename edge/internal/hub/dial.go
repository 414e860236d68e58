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
	"time"

	"github.com/coder/websocket"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/uplink"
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
		// The proxy's own certificate is checked in the usual way.
		transport.DialTLSContext = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := d(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return tls.Client(conn, &tls.Config{ServerName: proxy.Hostname(), MinVersion: tls.VersionTLS12}), nil
		}
	}
	return &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
}

// connection is a WebSocket to a cloud, and what that cloud can do.
type connection struct {
	ws       *websocket.Conn
	features uplink.Features
	trip     time.Duration
}

func (h *Hub) dial(ctx context.Context, address string) (*connection, error) {
	// TCP, TLS and the upgrade take one each.
	const trips = 3
	node, began := h.node.Load(), time.Now()
	ws, response, err := websocket.Dial(ctx, "wss://"+address+protocol.LinkPath, &websocket.DialOptions{ //nolint:bodyclose // Dial closes it
		HTTPClient: h.options.Dial.newClient(address, protocol.Pin(node.CA), node.Certificate), Subprotocols: []string{protocol.Subprotocol},
		HTTPHeader: http.Header{protocol.InstanceHeader: {h.instance}, protocol.FeaturesHeader: {protocol.FeatureRepeats}},
	})
	if err != nil && response != nil {
		return nil, answerError(response)
	}
	if err != nil {
		return nil, plainCause(err)
	}
	has := sets.New(header.List(response.Header, protocol.FeaturesHeader)...).Has
	features := uplink.Features{Tunnels: has(protocol.FeatureTunnels), Channels: has(protocol.FeatureChannels), Resume: has(protocol.FeatureResume)}
	return &connection{ws: ws, features: features, trip: time.Since(began) / trips}, nil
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
