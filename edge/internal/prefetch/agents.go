package prefetch

import (
	"context"
	"maps"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// The agents are kube-proxy and DNS. One that has run since before the kubelet was behind the edge has never asked that for anything.

func readsOfAgents(node string) map[overlay.Role][]protocol.Scope {
	services := protocol.Scope{Version: "v1", Resource: "services"}
	slices := protocol.Scope{Group: "discovery.k8s.io", Version: "v1", Resource: "endpointslices"}
	routed := slices
	routed.Labels = "!service.kubernetes.io/headless"
	return map[overlay.Role][]protocol.Scope{
		overlay.DNS: {services, slices, {Version: "v1", Resource: "namespaces"}},
		overlay.Proxy: {
			services, routed, {Version: "v1", Resource: "nodes", Fields: selector.NameField + "=" + node},
			{Group: "networking.k8s.io", Version: "v1", Resource: "servicecidrs"},
		},
	}
}

// Issued hears of a token that the apiserver has given the kubelet.
func (p *Prefetcher) Issued(token string) {
	if claims := satoken.Read(token); claims == nil || claims.Pod() == nil || overlay.RoleOfUser(claims.User()) == overlay.Other {
		return
	}
	select {
	case p.issued <- token:
	default:
	}
}

// fetchAs reads as the agent whose token it is.
func (p *Prefetcher) fetchAs(ctx context.Context, token string) (complete bool) {
	user := satoken.Read(token).User()
	if !p.fetch(ctx, authn.Credential{Token: token}, readsOfAgents(p.Node)[overlay.RoleOfUser(user)]) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tokens[user] = token
	return true
}

func (p *Prefetcher) fetchAsAgents(ctx context.Context) (complete bool) {
	complete = true
	for _, token := range p.agents() {
		if p.Pods.Current().Find(satoken.Read(token).Pod().UID) != nil && !p.fetchAs(ctx, token) {
			complete = false
		}
	}
	return complete
}

func (p *Prefetcher) agents() map[string]string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.tokens)
}
