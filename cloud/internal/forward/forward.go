// Package forward passes to the apiserver what a node cannot answer itself, always
// as the node's caller and never as the cloud.
package forward

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/metarelay/metarelay/cloud/internal/discovery"
	"github.com/metarelay/metarelay/cloud/internal/reach"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// pieceSize is the most that one Body frame carries.
const pieceSize = protocol.BodyWindow / 4

const foreignToken = `{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure",` +
	`"message":"Unauthorized: the token is bound to another node","reason":"Unauthorized","code":401}` + "\n"

// Forwarder makes each request once, and follows no redirect.
type Forwarder struct {
	center  *dynamiccontroller.HandlerCenter
	limits  reach.Limits
	catalog *discovery.Catalog
	base    *url.URL
	// anonymous has no credential. The apiserver prefers a client certificate to a
	// token, so the cloud's own transport would run callers' requests as the cloud.
	anonymous http.RoundTripper
	// own has the cloud's credential, and is used only to impersonate a node.
	own http.RoundTripper
}

// New returns a forwarder to the cluster of config.
func New(config *rest.Config, limits reach.Limits, center *dynamiccontroller.HandlerCenter, catalog *discovery.Catalog) (f *Forwarder, err error) {
	f = &Forwarder{center: center, limits: limits, catalog: catalog}
	if f.base, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, err
	}
	if f.anonymous, err = rest.TransportFor(rest.AnonymousClientConfig(config)); err != nil {
		return nil, err
	}
	own := rest.CopyConfig(config)
	own.Impersonate = rest.ImpersonationConfig{}
	f.own, err = rest.TransportFor(own)
	return f, err
}

// Forward answers a node's Request with the apiserver's response.
func (f *Forwarder) Forward(s *exchange.Stream, request *protocol.Request) error {
	credit := newCredit(s, request)
	outgoing, err := f.prepare(s.Context(), request)
	if err != nil {
		return protocol.Unsupported.Because(err.Error())
	}
	info := f.describe(outgoing)
	if err := f.withinLimits(info); err != nil {
		return err
	}
	if access.ForeignToken(s.Node, request.Token) {
		s.Send(&protocol.Response{Status: http.StatusUnauthorized, Header: http.Header{"Content-Type": {"application/json"}}})
		s.Send(&protocol.Body{Data: []byte(foreignToken), End: true})
		return nil
	}
	via := f.anonymous
	if request.AsNode {
		node := access.NodeUser(s.Node)
		via = transport.NewImpersonatingRoundTripper(transport.ImpersonationConfig{UserName: node.Username, Groups: node.Groups}, f.own)
	}
	response, err := via.RoundTrip(outgoing)
	if err != nil {
		return fmt.Errorf("the cloud got no answer from the apiserver: %w", err)
	}
	defer response.Body.Close()
	response.Header.Del("Date")
	head, body := &protocol.Response{Status: response.StatusCode, Header: response.Header}, io.Reader(response.Body)
	if request.AsNode && response.StatusCode == http.StatusForbidden {
		if body, err = blameCloud(body); err != nil {
			return err
		}
	}
	if stores(outgoing, info) && response.StatusCode < http.StatusMultipleChoices {
		if head.Written, body, err = f.settle(s, info, response); err != nil {
			return err
		}
	}
	s.Send(head)
	return sendBody(s, credit, body, trickles(outgoing.URL))
}

// blameCloud tells a 403 for the cloud from one for the node, whose body it returns. A
// node can do without the apiserver's answer to a read, but must pass a real refusal on.
func blameCloud(body io.Reader) (io.Reader, error) {
	start, err := io.ReadAll(io.LimitReader(body, pieceSize))
	if bytes.Contains(start, []byte(" cannot impersonate resource ")) {
		err = protocol.CloudForbidden.Because("metarelay-cloud needs permission to impersonate this node, to forward requests from its plain endpoint")
	}
	return io.MultiReader(bytes.NewReader(start), body), err
}

func (f *Forwarder) prepare(ctx context.Context, request *protocol.Request) (*http.Request, error) {
	// Only the path and the query are the node's to choose.
	uri, err := url.ParseRequestURI(request.URI)
	if err != nil || uri.Host != "" || !strings.HasPrefix(uri.Path, "/") {
		return nil, errors.New("the request has no valid path")
	}
	target := *f.base
	target.Path = strings.TrimSuffix(f.base.Path, "/") + uri.Path
	target.RawPath = strings.TrimSuffix(f.base.EscapedPath(), "/") + uri.EscapedPath()
	target.RawQuery = uri.RawQuery
	if f.base.Path != "" && strings.Contains(uri.Path+"/", "/../") {
		return nil, errors.New("the request's path leaves the apiserver")
	}
	outgoing, err := http.NewRequestWithContext(ctx, request.Method, target.String(), bytes.NewReader(request.Body))
	if err != nil {
		return nil, errors.New("the request has no valid method")
	}
	for name, values := range request.Header {
		name = http.CanonicalHeaderKey(name)
		if strings.HasPrefix(name, "Impersonate-") && request.AsNode {
			return nil, errors.New("a node may not impersonate")
		}
		if protocol.Forwarded(name) {
			outgoing.Header[name] = values
		}
	}
	if request.Token != "" && !request.AsNode {
		outgoing.Header.Set("Authorization", "Bearer "+request.Token)
	}
	return outgoing, nil
}

// trickles says whether a response must be passed on as it comes. Others are
// gathered into large pieces, which compress better.
func trickles(u *url.URL) bool {
	query := u.Query()
	return query.Has("watch") || query.Has("follow") || strings.Contains(u.Path, "/watch/") || strings.Contains(u.Path, "/proxy")
}

func sendBody(s *exchange.Stream, credit *credit, body io.Reader, trickle bool) error {
	buffer := make([]byte, credit.piece)
	for {
		if err := credit.await(s.Context(), credit.piece); err != nil {
			return err
		}
		n, err := body.Read(buffer)
		for !trickle && err == nil && n < len(buffer) {
			var more int
			more, err = body.Read(buffer[n:])
			n += more
		}
		credit.left.Add(int64(-n))
		end := errors.Is(err, io.EOF)
		if n > 0 || end {
			s.Send(&protocol.Body{Data: buffer[:n], End: end})
		}
		if end {
			return nil
		}
		if err != nil {
			return fmt.Errorf("the apiserver's answer broke off: %w", err)
		}
	}
}

// credit is how much more of a body the node has room for.
type credit struct {
	piece int64
	left  atomic.Int64
	grown chan struct{}
}

func newCredit(s *exchange.Stream, request *protocol.Request) *credit {
	window := int64(protocol.BodyWindow)
	if request.Narrow {
		window = protocol.NarrowWindow
	}
	c := &credit{piece: window / 4, grown: make(chan struct{}, 1)}
	c.left.Store(window)
	s.OnFrame(func(f protocol.Frame) {
		if more, ok := f.(*protocol.Credit); ok {
			c.left.Add(int64(more.Bytes))
			select {
			case c.grown <- struct{}{}:
			default:
			}
		}
	})
	return c
}

func (c *credit) await(ctx context.Context, bytes int64) error {
	for c.left.Load() < bytes {
		select {
		case <-c.grown:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
