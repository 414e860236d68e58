// Package overlay changes what the kubelet, kube-proxy and DNS read, so that the node works on its own.
// Each rule is a departure from the apiserver's answer, and docs/node.md lists them. Views stay true copies.
package overlay

import (
	"strings"

	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Role is what a caller is to the node.
type Role int

// Only the last three get overlays.
const (
	Other Role = iota
	Kubelet
	Proxy
	DNS
)

var rolesByUser = map[string]Role{
	"system:kube-proxy":                            Proxy,
	"system:serviceaccount:kube-system:kube-proxy": Proxy,
	"system:serviceaccount:kube-system:coredns":    DNS,
	"system:serviceaccount:kube-system:kube-dns":   DNS,
}

// RoleOfUser knows kube-proxy and DNS by their usual accounts.
func RoleOfUser(user string) Role { return rolesByUser[user] }

// RoleOf knows them by their programs' names too. Anybody may claim those, and gets no more for it than the addresses of the node's pods.
func RoleOf(user, userAgent string) Role {
	if role := RoleOfUser(user); role != Other {
		return role
	}
	switch program, _, _ := strings.Cut(strings.ToLower(userAgent), "/"); program {
	case "kube-proxy":
		return Proxy
	case "coredns":
		return DNS
	}
	return Other
}

// rule changes the objects of one resource.
type rule struct {
	// apply returns nil for an object that stays as it is.
	apply func(f *facts, object []byte) []byte
	// subject names the facts that an object's result depends on, and stamp differs when those do. Both are nil
	// if the result changes only with the object, which then keeps its resourceVersion.
	subject func(object []byte) string
	stamp   func(f *facts, subject string) string
}

func (r rule) moves() bool { return r.stamp != nil }

// For returns the source of a caller's read of whole objects, or nil if no rule concerns it.
func (o *Overlays) For(role Role, scope *selector.Selector) source.Source {
	r, found := o.ruleFor(role, scope)
	if !found {
		return nil
	}
	return &layer{below: o.options.Below, rule: r, history: o.history, versions: o.versions}
}

func (o *Overlays) ruleFor(role Role, scope *selector.Selector) (rule, bool) {
	if scope.GVR().Version != "v1" {
		return rule{}, false
	}
	resource, name := scope.GVR().GroupResource().String(), scope.Exact(selector.NameField)
	routes := role == Proxy || role == DNS
	switch {
	case role == Kubelet && resource == "services":
		return rule{apply: o.node.leadServiceHere}, true
	case role == Kubelet && resource == "pods":
		return rule{apply: keepOptedOutAway}, true
	case role == Kubelet && resource == "configmaps" && (name == "" || name == rootsConfigMap || name == proxyConfigMap):
		return rule{apply: o.node.changeConfigMap}, true
	case role == Proxy && resource == "services":
		return rule{apply: hideReserved, subject: func([]byte) string { return "" }, stamp: (*facts).stampOfReserved}, true
	case role == Proxy && resource == "endpointslices.discovery.k8s.io":
		return rule{apply: o.sliceForProxy, subject: serviceOfSlice, stamp: (*facts).stampOfService}, true
	case role == DNS && resource == "endpointslices.discovery.k8s.io":
		return rule{apply: o.node.correctSlice, subject: serviceOfSlice, stamp: (*facts).stampOfService}, true
	case routes && resource == "endpoints":
		return rule{apply: o.node.correctEndpoints, subject: keyOf, stamp: (*facts).stampOfService}, true
	}
	return rule{}, false
}

func (o *Overlays) sliceForProxy(f *facts, slice []byte) []byte {
	if serviceOfSlice(slice) != apiserverService {
		return o.node.correctSlice(f, slice)
	}
	led := o.node.leadSliceHere(slice)
	if led != nil {
		o.options.Apiservers(endpointsIn(slice))
	}
	return led
}
