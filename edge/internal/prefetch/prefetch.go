// Package prefetch has the node hold what kube-proxy and DNS will read after a reboot, as soon as the kubelet has their pods' tokens.
// One that has run since before the kubelet was behind the edge has never asked the edge for it.
package prefetch

import (
	"context"
	"errors"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// maxWaiting is far above such pods on one node. The kubelet brings each a new token within the hour.
	maxWaiting = 16
	attempts   = 5
	retryAfter = 5 * time.Second
)

// Prefetcher reads as those pods.
type Prefetcher struct {
	client *nodeclient.Client
	scopes map[overlay.Role][]protocol.Scope
	tokens chan string
}

// New returns one for a node.
func New(node string, client *nodeclient.Client) *Prefetcher {
	services := protocol.Scope{Version: "v1", Resource: "services"}
	slices := protocol.Scope{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	routed := slices
	routed.Labels = "!service.kubernetes.io/headless"
	return &Prefetcher{client: client, tokens: make(chan string, maxWaiting), scopes: map[overlay.Role][]protocol.Scope{
		overlay.DNS: {services, slices, {Version: "v1", Resource: "namespaces"}},
		overlay.Proxy: {
			services, routed, {Version: "v1", Resource: "nodes", Fields: selector.NameField + "=" + node},
			{Group: "networking.k8s.io", Version: "v1", Resource: "servicecidrs"},
		},
	}}
}

// Issued hears of a token that the apiserver has given the kubelet.
func (p *Prefetcher) Issued(token string) {
	if claims := satoken.Read(token); claims == nil || claims.Pod() == nil || overlay.RoleOfUser(claims.User()) == overlay.Other {
		return
	}
	select {
	case p.tokens <- token:
	default:
	}
}

// Run fetches until ctx ends. reach waits until the apiserver is within reach.
func (p *Prefetcher) Run(ctx context.Context, reach func(context.Context) error) error {
	// done has the last pod of each account that all was fetched for.
	done := map[string]string{}
	for {
		select {
		case <-ctx.Done():
			return nil
		case token := <-p.tokens:
			claims := satoken.Read(token)
			if done[claims.User()] != claims.Pod().UID && p.fetch(ctx, reach, token, p.scopes[overlay.RoleOfUser(claims.User())]) {
				done[claims.User()] = claims.Pod().UID
			}
		}
	}
}

func (p *Prefetcher) fetch(ctx context.Context, reach func(context.Context) error, token string, scopes []protocol.Scope) (complete bool) {
	for failures := 0; len(scopes) > 0 && failures < attempts && reach(ctx) == nil; {
		err := p.hold(ctx, token, scopes[0])
		if denied, is := errors.AsType[*gate.Denied](err); is && denied.User == "" && denied.Unverified == nil {
			return false // the token is for another audience
		}
		if settled(err) {
			scopes = scopes[1:]
			continue
		}
		klog.V(1).InfoS("Cannot fetch what kube-proxy or DNS will read", "resource", scopes[0].Resource, "cause", err.Error())
		failures++
		select {
		case <-time.After(retryAfter):
		case <-ctx.Done():
		}
	}
	return len(scopes) == 0
}

// settled includes what the pod could not read either.
func settled(err error) bool {
	denied, is := errors.AsType[*gate.Denied](err)
	return err == nil || is && denied.Unverified == nil || protocol.NotFound.Is(err) || protocol.CloudForbidden.Is(err)
}

func (p *Prefetcher) hold(ctx context.Context, token string, scope protocol.Scope) error {
	parsed, err := selector.Parse(scope)
	if err != nil {
		return err
	}
	return p.client.Hold(ctx, authn.Credential{Token: token}, parsed)
}
