package apiserver

import (
	"path"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// resource is in version v1 of its group.
type resource struct {
	group, name, kind string
	namespaced        bool
	// fields can be selected on, besides the name and the namespace.
	fields []string
	// forbidden keeps the cloud from running informers that no scenario needs.
	forbidden bool
}

const rbac = "rbac.authorization.k8s.io"

var resources = []*resource{
	{name: "configmaps", kind: "ConfigMap", namespaced: true},
	{name: "events", kind: "Event", namespaced: true, fields: []string{"type", "reason"}},
	{name: "secrets", kind: "Secret", namespaced: true, fields: []string{"type"}},
	{name: "services", kind: "Service", namespaced: true},
	{name: "nodes", kind: "Node"},
	{group: "coordination.k8s.io", name: "leases", kind: "Lease", namespaced: true},
	{group: rbac, name: "roles", kind: "Role", namespaced: true, forbidden: true},
	{group: rbac, name: "rolebindings", kind: "RoleBinding", namespaced: true, forbidden: true},
	{group: rbac, name: "clusterroles", kind: "ClusterRole", forbidden: true},
	{group: rbac, name: "clusterrolebindings", kind: "ClusterRoleBinding", forbidden: true},
}

func findResource(group, name string) *resource {
	for _, r := range resources {
		if r.group == group && r.name == name {
			return r
		}
	}
	return nil
}

func (r *resource) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.group, Resource: r.name}
}

func (r *resource) apiVersion() string { return path.Join(r.group, "v1") }

// documents returns what is served under paths that are no resource's.
func documents() map[string][]byte {
	typed := func(kind string) metav1.TypeMeta { return metav1.TypeMeta{Kind: kind, APIVersion: "v1"} }
	all := map[string][]byte{
		"/version":        []byte(`{"major":"1","minor":"34","gitVersion":"v1.34.0"}`),
		"/readyz":         []byte("ok"),
		"/openid/v1/jwks": []byte(`{"keys":[]}`),
		"/api":            encode(metav1.APIVersions{TypeMeta: typed("APIVersions"), Versions: []string{"v1"}}),
	}
	groups, byGroup := metav1.APIGroupList{TypeMeta: typed("APIGroupList")}, map[string][]metav1.APIResource{}
	for _, r := range resources {
		at := "/api/v1"
		if r.group != "" {
			at = "/apis/" + r.apiVersion()
		}
		if r.group != "" && byGroup[r.group] == nil {
			version := metav1.GroupVersionForDiscovery{GroupVersion: r.apiVersion(), Version: "v1"}
			group := metav1.APIGroup{TypeMeta: typed("APIGroup"), Name: r.group, Versions: []metav1.GroupVersionForDiscovery{version}, PreferredVersion: version}
			groups.Groups = append(groups.Groups, group)
			all["/apis/"+r.group] = encode(group)
		}
		verbs := []string{"create", "delete", "get", "list", "patch", "update", "watch"}
		byGroup[r.group] = append(byGroup[r.group], metav1.APIResource{Name: r.name, Kind: r.kind, Namespaced: r.namespaced, Verbs: verbs})
		all[at] = encode(metav1.APIResourceList{TypeMeta: typed("APIResourceList"), GroupVersion: r.apiVersion(), APIResources: byGroup[r.group]})
	}
	all["/apis"] = encode(groups)
	return all
}
