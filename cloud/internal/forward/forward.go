// Package forward passes to the apiserver what a node cannot answer itself, always
// as the node's caller and never as the cloud.
package forward

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/endpoints/request"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/asnode"
	"github.com/metarelay/metarelay/cloud/internal/discovery"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/internal/header"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxRefusal is how much of a 403 is read to see whom it is for.
	maxRefusal = 64 << 10
	// gatherTime is how long a part of an answer waits for the rest.
	gatherTime = 50 * time.Millisecond
)

// Forwarder makes each request once, and follows no redirect.
type Forwarder struct {
	center  *dynamiccontroller.HandlerCenter
	limits  reach.Limits
	catalog *discovery.Catalog
	nodes   *asnode.Nodes
	base    *url.URL
	// upgrades speak HTTP/1.1 alone, as no other version can switch protocols.
	requests, upgrades transports
	uploads            *uploads
	channels           *channelBudget
	confiner           *confiner
}

// New returns a forwarder to the cluster of config.
func New(config *rest.Config, limits reach.Limits, center *dynamiccontroller.HandlerCenter, catalog *discovery.Catalog, nodes *asnode.Nodes, topology *sites.Topology) (f *Forwarder, err error) {
	f = &Forwarder{
		center: center, limits: limits, catalog: catalog, nodes: nodes,
		uploads: newUploads(), channels: &channelBudget{byNode: map[string]int{}}, confiner: newConfiner(topology, center),
	}
	if f.base, _, err = rest.DefaultServerUrlFor(config); err != nil {
		return nil, err
	}
	if f.requests, err = newTransports(config); err != nil {
		return nil, err
	}
	http1 := rest.CopyConfig(config)
	http1.NextProtos = []string{"http/1.1"}
	f.upgrades, err = newTransports(http1)
	return f, err
}

// Forward answers a node's Request with the apiserver's response.
func (f *Forwarder) Forward(s *exchange.Stream, asked *protocol.Request) error {
	return f.forward(s, asked, nil)
}

// shortcut sends an answer in a way of its own and returns nil, or returns the body for the usual way.
type shortcut func(head *protocol.Response, body io.Reader, response *http.Response) (rest io.Reader)

func (f *Forwarder) forward(s *exchange.Stream, asked *protocol.Request, try shortcut) error {
	outgoing, err := f.prepare(s.Context(), asked)
	if err != nil {
		return protocol.Unsupported.Because(err.Error())
	}
	info := f.describe(outgoing)
	if err := f.withinLimits(info); err != nil {
		return err
	}
	if access.ForeignToken(s.Node, asked.Token) {
		return answerWith(s, apierrors.NewUnauthorized("Unauthorized: the token is bound to another node"))
	}
	via, err := f.transportFor(s, asked)
	if protocol.CloudForbidden.Is(err) {
		return err
	}
	if err != nil {
		return answerWith(s, apierrors.NewServiceUnavailable("metarelay-cloud cannot act as this node yet: "+err.Error()))
	}
	confinement, refusal := f.confiner.prepare(s, outgoing, info)
	if refusal != nil {
		return answerWith(s, refusal)
	}
	b, refusal := f.uploads.attach(s, asked)
	if refusal != nil {
		return answerWith(s, refusal)
	}
	defer b.close()
	if asked.More {
		outgoing = withUpload(outgoing, b.up, asked.Length)
	}
	response, err := via.RoundTrip(outgoing)
	if err != nil {
		return fmt.Errorf("the cloud got no answer from the apiserver: %w", err)
	}
	defer response.Body.Close()
	if response.StatusCode == http.StatusSwitchingProtocols {
		return splice(s, b, asked, response)
	}
	if refusal := confinement.refusal(response); refusal != nil {
		return answerWith(s, refusal)
	}
	if err := confinement.apply(s.Context(), response); err != nil {
		return err
	}
	head, body := headOf(response, info), io.Reader(response.Body)
	if asked.Kubelet && response.StatusCode == http.StatusUnauthorized {
		f.nodes.Refused(s.Node, via)
	}
	if asked.AsNode && response.StatusCode == http.StatusForbidden {
		body, err = blameCloud(body)
		if asked.Kubelet && protocol.CloudForbidden.Is(err) {
			f.nodes.Refused(s.Node, nil)
		}
		if err != nil {
			return err
		}
	}
	if f.stores(outgoing, info) && response.StatusCode < http.StatusMultipleChoices {
		if head.Written, body, err = f.settleEncoded(s, info, response); err != nil {
			return err
		}
	}
	if try != nil {
		if body = try(head, body, response); body == nil {
			return nil
		}
	}
	s.Send(head)
	if err := b.down.Copy(s.Context(), flow.Source{Reader: body, Linger: linger(outgoing.URL), Trailer: trailerOf(response)}); err != nil {
		return fmt.Errorf("the apiserver's answer broke off: %w", err)
	}
	return nil
}

// answerWith answers in the apiserver's place. Unlike a Refusal, that leaves a node in no doubt that the request had no effect.
func answerWith(s *exchange.Stream, refusal *apierrors.StatusError) error {
	status := refusal.Status()
	status.Kind, status.APIVersion = "Status", "v1"
	body, err := json.Marshal(status)
	if err != nil {
		return err
	}
	s.Send(&protocol.Response{Status: int(status.Code), Header: http.Header{"Content-Type": {"application/json"}}})
	s.Send(&protocol.Body{Data: append(body, '\n'), End: true})
	return nil
}

func headOf(response *http.Response, info *request.RequestInfo) *protocol.Response {
	kept := header.EndToEnd(response.Header)
	// The node adds its own for free. A backend's may be the base of its Expires.
	if info == nil || info.Subresource != "proxy" {
		kept.Del("Date")
	}
	if len(response.Trailer) > 0 {
		kept.Set("Trailer", strings.Join(slices.Sorted(maps.Keys(response.Trailer)), ", "))
	}
	return &protocol.Response{Status: response.StatusCode, Header: kept}
}

// trailerOf looks only when it is called, as trailers that were not announced come in a new map.
func trailerOf(response *http.Response) func() map[string][]string {
	return func() map[string][]string { return response.Trailer }
}

// blameCloud tells a 403 for the cloud from one for the node, whose body it returns. A
// node can do without the apiserver's answer to a read, but must pass a real refusal on.
func blameCloud(body io.Reader) (io.Reader, error) {
	start, err := io.ReadAll(io.LimitReader(body, maxRefusal))
	if bytes.Contains(start, []byte(" cannot impersonate resource ")) {
		err = protocol.CloudForbidden.Because("metarelay-cloud needs permission to impersonate this node, to forward requests from its plain endpoint")
	}
	return io.MultiReader(bytes.NewReader(start), body), err
}

// linger is 0 for an answer whose reader waits for each part of it.
func linger(u *url.URL) time.Duration {
	query := u.Query()
	if query.Has("watch") || query.Has("follow") || strings.Contains(u.Path, "/watch/") || strings.Contains(u.Path, "/proxy") {
		return 0
	}
	return gatherTime
}
