// Package prefetch has the node hold what the kubelet, kube-proxy and DNS will read after a reboot, and may never have asked this edge for.
package prefetch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/gate"
	"github.com/metarelay/metarelay/edge/internal/nodeclient"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/edge/internal/pods"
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

// Prefetcher reads as they would.
type Prefetcher struct {
	// Fixed.
	node   string
	client *nodeclient.Client
	pods   *pods.Table
	scopes map[overlay.Role][]protocol.Scope
	tokens chan string

	namedHeld atomic.Bool

	mu sync.Mutex
	// done has the last pod of each account that all was fetched for.
	done map[string]string
}

// New returns one for a node.
func New(node string, client *nodeclient.Client, table *pods.Table) *Prefetcher {
	services := protocol.Scope{Version: "v1", Resource: "services"}
	slices := protocol.Scope{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	routed := slices
	routed.Labels = "!service.kubernetes.io/headless"
	return &Prefetcher{node: node, client: client, pods: table, done: map[string]string{}, tokens: make(chan string, maxWaiting), scopes: map[overlay.Role][]protocol.Scope{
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

// Run fetches for kube-proxy and DNS as soon as the kubelet has their pods' tokens, until ctx ends. reach waits until the apiserver is within reach.
func (p *Prefetcher) Run(ctx context.Context, reach func(context.Context) error) error {
	for {
		select {
		case <-ctx.Done():
			return nil
		case token := <-p.tokens:
			p.fetchFor(ctx, reach, token)
		}
	}
}

func (p *Prefetcher) fetchFor(ctx context.Context, reach func(context.Context) error, token string) {
	claims := satoken.Read(token)
	user, pod := claims.User(), claims.Pod().UID
	if p.doneFor(user) == pod || !p.fetch(ctx, reach, authn.Credential{Token: token}, p.scopes[overlay.RoleOfUser(user)]) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done[user] = pod
}

func (p *Prefetcher) doneFor(user string) (pod string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.done[user]
}

// Lacking says what it has yet to fetch since the start. It has the tokens for that only once the kubelet has started or renewed them.
func (p *Prefetcher) Lacking() error {
	if !p.namedHeld.Load() {
		return errors.New("the node does not yet hold all that its pods name")
	}
	for _, pod := range p.pods.Current().Pods {
		user := "system:serviceaccount:" + pod.Namespace + ":" + pod.Account
		if len(pod.Running) > 0 && overlay.RoleOfUser(user) != overlay.Other && p.doneFor(user) == "" {
			return fmt.Errorf("the node does not yet hold what the pod %s/%s reads at its start", pod.Namespace, pod.Name)
		}
	}
	return nil
}

func (p *Prefetcher) fetch(ctx context.Context, reach func(context.Context) error, credential authn.Credential, scopes []protocol.Scope) (complete bool) {
	for failures := 0; len(scopes) > 0 && failures < attempts && reach(ctx) == nil; {
		err := p.hold(ctx, credential, scopes[0])
		if denied, is := errors.AsType[*gate.Denied](err); is && denied.User == "" && denied.Unverified == nil {
			return false // the token is for another audience
		}
		if settled(err) {
			scopes = scopes[1:]
			continue
		}
		klog.V(1).InfoS("Cannot fetch what a reboot will need", "resource", scopes[0].Resource, "cause", err.Error())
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

func (p *Prefetcher) hold(ctx context.Context, credential authn.Credential, scope protocol.Scope) error {
	parsed, err := selector.Parse(scope)
	if err != nil {
		return err
	}
	return p.client.Hold(ctx, credential, parsed)
}
