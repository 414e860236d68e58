package forward

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// transports reach the apiserver, and add nothing of their own to a request but a credential.
type transports struct {
	// anonymous has no credential. The apiserver prefers a client certificate to a
	// token, so the cloud's own transport would run callers' requests as the cloud.
	anonymous http.RoundTripper
	// own has the cloud's credential, and is used only to impersonate a node.
	own http.RoundTripper
}

func newTransports(config *rest.Config) (t transports, err error) {
	own := rest.CopyConfig(config)
	own.Impersonate, own.UserAgent, own.DisableCompression = rest.ImpersonationConfig{}, "", true
	if t.anonymous, err = rest.TransportFor(rest.AnonymousClientConfig(own)); err != nil {
		return t, err
	}
	t.own, err = rest.TransportFor(own)
	return t, err
}

// of returns the transport for a node's request.
func (t transports) of(node string, asked *protocol.Request) http.RoundTripper {
	if !asked.AsNode {
		return t.anonymous
	}
	user := access.NodeUser(node)
	return transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: user.Username, Groups: user.Groups}, t.own)
}

// transportFor fails only if the cloud cannot act as the node for its kubelet. No kubelet upgrades a connection.
func (f *Forwarder) transportFor(s *exchange.Stream, asked *protocol.Request) (http.RoundTripper, error) {
	if asked.Upgrade != "" {
		return f.upgrades.of(s.Node, asked), nil
	}
	if asked.AsNode && asked.Kubelet {
		if certified, err := f.nodes.Transport(s.Context(), s.Node); certified != nil || err != nil {
			return certified, err
		}
	}
	return f.requests.of(s.Node, asked), nil
}

// prepare makes the request for the apiserver, or says why a node may not ask for it.
func (f *Forwarder) prepare(ctx context.Context, asked *protocol.Request) (*http.Request, error) {
	if asked.More && (asked.Upgrade != "" || asked.Method == http.MethodConnect || len(asked.Body) > 0 || asked.Length < 0) {
		return nil, errors.New("this request cannot have a streamed body")
	}
	target, err := f.target(asked.URI)
	if err != nil {
		return nil, err
	}
	outgoing, err := http.NewRequestWithContext(cluster.Quiet(ctx), asked.Method, f.base.String(), bytes.NewReader(asked.Body))
	if err != nil {
		return nil, errors.New("the request has no valid method")
	}
	outgoing.URL = target
	outgoing.Header, err = headerFor(asked)
	return outgoing, err
}

// target takes only the path and the query from a node.
func (f *Forwarder) target(asked string) (*url.URL, error) {
	uri, err := url.ParseRequestURI(asked)
	if err != nil || uri.Host != "" || !strings.HasPrefix(uri.Path, "/") {
		return nil, errors.New("the request has no valid path")
	}
	if f.base.Path != "" && strings.Contains(uri.Path+"/", "/../") {
		return nil, errors.New("the request's path leaves the apiserver")
	}
	// It would end the target in the first line of HTTP/1.
	if strings.Contains(uri.RawQuery, " ") {
		return nil, errors.New("the request's query has a space that is not escaped")
	}
	target := *f.base
	target.Path = strings.TrimSuffix(f.base.Path, "/") + uri.Path
	target.RawPath = strings.TrimSuffix(f.base.EscapedPath(), "/") + uri.EscapedPath()
	target.RawQuery, target.ForceQuery = uri.RawQuery, uri.ForceQuery
	return &target, nil
}

// headerFor filters what a node has filtered already, as the node may be anybody's. The cloud alone writes
// Connection: a proxy on the way would drop whatever that names, such as the headers that impersonate the node.
func headerFor(asked *protocol.Request) (http.Header, error) {
	h := header.ForApiserver(asked.Header)
	for name := range h {
		if asked.AsNode && strings.HasPrefix(name, "Impersonate-") {
			return nil, errors.New("a node may not impersonate")
		}
	}
	switch {
	case asked.AsNode:
		h.Del("Authorization")
	case asked.Token != "":
		h.Set("Authorization", "Bearer "+asked.Token)
	}
	if !asked.More {
		h.Del("Expect")
	}
	if h["User-Agent"] == nil {
		h.Set("User-Agent", "") // for none, where Go would send its own
	}
	if asked.Upgrade == "" {
		return h, nil
	}
	if !mayUpgrade(asked) {
		return nil, errors.New("metarelay does not switch to that protocol")
	}
	h.Set("Connection", "Upgrade")
	h.Set("Upgrade", asked.Upgrade)
	return h, nil
}

// mayUpgrade lets a connection that has the cloud's own certificate switch only to what Kubernetes itself uses.
func mayUpgrade(asked *protocol.Request) bool {
	if asked.AsNode {
		return strings.EqualFold(asked.Upgrade, "websocket") || strings.EqualFold(asked.Upgrade, "SPDY/3.1")
	}
	return header.Tunnels(asked.Upgrade)
}
