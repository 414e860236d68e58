package rights

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/controllers"
	"github.com/metarelay/metarelay/cloud/internal/reach"
)

// Need is some rights that serve one purpose.
type Need struct {
	Rights []Right
	// Without says what happens without them.
	Without string
	// Essential rights are those without which no node is served.
	Essential bool
}

func (n Need) String() string {
	return fmt.Sprintf("the cloud may not %s, so %s", Describe(n.Rights), n.Without)
}

// Settings are those of the cloud's that decide what it needs.
type Settings struct {
	SystemNamespace, ServingSigner string
	Limits                         reach.Limits
	Controllers                    *controllers.Registry
}

// Needs returns what a cloud needs, the essential first. A test holds it equal to what the chart grants.
// The rights to act as nodes are left out, since no setting says that any node will ask for that.
func (s Settings) Needs() []Need {
	own := s.SystemNamespace
	needs := []Need{
		{slices.Concat(to("tokenreviews.authentication.k8s.io", "", "create"), to("subjectaccessreviews.authorization.k8s.io", "", "create")), "nodes can hold nothing for their callers, and fail them offline", true},
		{to("secrets", own, "get", "list"), "no node can be admitted", true},
		{to("secrets", own, "watch", "create", "update", "delete"), "joins, revocations or the removal of tokens come late or fail", false},
		{to("leases.coordination.k8s.io", own, "get", "list", "watch", "create", "update", "patch", "delete"), "the election or `node list` fails", false},
		{to("nodes", "", "get", "list", "watch"), "sites, autonomy and tokens without a name do not work", false},
		{to("customresourcedefinitions.apiextensions.k8s.io", "", "get"), "custom resources lack their columns and field selectors offline", false},
		{to("apiservices.apiregistration.k8s.io", "", "list"), "some APIs count as aggregated, and are not there offline", false},
		{paths("/openid/v1/jwks", "/.well-known/openid-configuration"), "nodes cannot check new tokens offline", false},
		{paths("/readyz", "/readyz/informer-sync"), "an apiserver that is starting may end rights that exist", false},
		{named("kube-root-ca.crt", to("configmaps", own, "list")), "a change of the cluster's CA may go unnoticed", false},
		{
			slices.Concat(follow("", "clusterroles.rbac.authorization.k8s.io", "clusterrolebindings.rbac.authorization.k8s.io"),
				s.relayed("roles.rbac.authorization.k8s.io", "list", "watch"), s.relayed("rolebindings.rbac.authorization.k8s.io", "list", "watch")),
			"a change of RBAC reaches nodes later", false,
		},
		{s.boundObjects(), "a token's end reaches nodes later", false},
		{
			slices.Concat(s.relayed("services", "list", "watch"), s.relayed("endpoints", "patch"), s.relayed("endpointslices.discovery.k8s.io", "patch")),
			"Services are not kept to their sites", false,
		},
	}
	for _, c := range s.ofControllers() {
		if s.Controllers.Off(c.name) == nil {
			needs = append(needs, Need{Rights: c.rights, Without: fmt.Sprintf("%s (--controllers=*,-%s does without)", c.without, c.name)})
		}
	}
	return needs
}

type controllerNeed struct {
	name    string
	rights  []Right
	without string
}

func (s Settings) ofControllers() []controllerNeed {
	const requests = "certificatesigningrequests.certificates.k8s.io"
	own := s.SystemNamespace
	var data []Right
	for _, resource := range s.Limits.Resources() {
		data = append(data, s.relayed(resource, "list", "watch")...)
	}
	if data == nil {
		data = s.relayed("*.*", "list", "watch")
	}
	return []controllerNeed{
		{controllers.Views, data, "what it may not follow is forwarded, and is not there offline"},
		{controllers.ServingCertificates, slices.Concat(
			to(requests, "", "get", "create", "delete"), to("certificatesigningrequests/approval.certificates.k8s.io", "", "update"),
			named(s.ServingSigner, to("signers.certificates.k8s.io", "", "approve")),
		), "nodes get no certificate that pods trust"},
		{controllers.Autonomy, slices.Concat(s.relayed("pods", "patch"), to("events", "", "create")), "the pods of offline nodes are evicted"},
		{controllers.NodeLabels, slices.Concat(to("nodes", "", "patch"), to("pods", own, "list", "watch", "delete")), "a replica may run on an edge node"},
		{controllers.EdgeUpgrades, follow(own, "daemonsets.apps", "controllerrevisions.apps"), "the edges' DaemonSet is not upgraded"},
	}
}

// boundObjects are the rights to what tokens are bound to.
func (s Settings) boundObjects() []Right {
	all := slices.Concat(s.relayed("pods", "get", "list", "watch"), s.relayed("serviceaccounts", "get", "list", "watch"))
	if s.Limits.Resource(schema.GroupResource{Resource: "secrets"}) == nil {
		all = append(all, s.relayed("secrets", "get", "list", "watch")...)
	}
	return all
}

// relayed returns rights in each namespace that is relayed.
func (s Settings) relayed(resource string, verbs ...string) (all []Right) {
	for _, namespace := range s.Limits.Namespaces() {
		all = append(all, to(resource, namespace, verbs...)...)
	}
	if all == nil {
		return to(resource, "", verbs...)
	}
	return all
}

func to(resource, namespace string, verbs ...string) []Right {
	return To(schema.ParseGroupResource(resource), namespace, verbs...)
}

func follow(namespace string, resources ...string) (all []Right) {
	for _, resource := range resources {
		all = append(all, to(resource, namespace, "list", "watch")...)
	}
	return all
}

func named(name string, all []Right) []Right {
	for i := range all {
		all[i].Name = name
	}
	return all
}

func paths(paths ...string) (all []Right) {
	for _, path := range paths {
		all = append(all, Right{Verb: "get", Path: path})
	}
	return all
}
