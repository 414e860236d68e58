package edge

import (
	"github.com/metarelay/metarelay/edge/internal/overlay"
	"github.com/metarelay/metarelay/pkg/selector"
)

// essential is the callers without whom a node cannot boot: the kubelet, kube-proxy and DNS. It implements catalog.Essential.
type essential struct {
	node   string
	access *access
}

func (e essential) Is(user string) bool {
	return user == "system:node:"+e.node || overlay.RoleOfUser(user) != overlay.Other
}

func (e essential) identities() []string { return e.access.authn.IdentitiesOf(e.Is) }

func (e essential) MayRead(scope *selector.Selector) bool {
	return e.access.authz.Carries(e.identities(), scope)
}
