package hub

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const maxAnswer = 16 << 10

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

func refused(err error) bool {
	_, is := errors.AsType[refusedError](err)
	return is || errors.Is(err, identity.ErrOtherCloud)
}

// newClient returns a client that talks only to the pinned cloud, by any name or address.
func (h *Hub) newClient(address, pin string, certificates ...tls.Certificate) *http.Client {
	transport := &http.Transport{
		Proxy: http.ProxyFromEnvironment, DialContext: h.options.Dial, DisableKeepAlives: true, DisableCompression: true,
		TLSClientConfig: &tls.Config{
			MinVersion: tls.VersionTLS13, Certificates: certificates,
			InsecureSkipVerify: true, //nolint:gosec // VerifyConnection checks the pin instead of the host name
			VerifyConnection: func(state tls.ConnectionState) error {
				_, err := identity.VerifyCloud(state.PeerCertificates, pin)
				return err
			},
		},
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
		HTTPClient: h.newClient(address, protocol.Pin(node.CA), node.Certificate), Subprotocols: []string{protocol.Subprotocol},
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

// join trades the token for an identity, and stores it.
func (h *Hub) join(ctx context.Context, address string, token protocol.JoinToken) error {
	csr, err := identity.Request(h.options.Dir)
	if err != nil {
		return err
	}
	body, err := json.Marshal(protocol.JoinRequest{Node: h.options.NodeName, CSR: csr})
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+address+protocol.JoinPath, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+token.Text())
	response, err := h.newClient(address, token.CA).Do(request)
	if errors.Is(err, identity.ErrOtherCloud) {
		return refusedError("the join token is for another cloud: the server's CA is not the one that the token pins")
	}
	if err != nil {
		return plainCause(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return answerError(response)
	}
	var answer protocol.JoinResponse
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswer)).Decode(&answer); err != nil {
		return err
	}
	return h.adopt(answer.Certificate, response.TLS.PeerCertificates[1])
}

func (h *Hub) adopt(certificate []byte, ca *x509.Certificate) error {
	node, err := identity.Save(h.options.Dir, certificate, ca)
	if err == nil {
		h.node.Store(node)
	}
	return err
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
