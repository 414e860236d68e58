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

// Needs leaves out single pods. The kubelet gets each of its own, and offline finds it among them all.
func (e essential) Needs(scope *selector.Selector) bool {
	onePod := scope.GVR().GroupResource().String() == "pods" && scope.Exact(selector.NameField) != ""
	return !onePod && e.access.authz.Carries(e.identities(), scope)
}
