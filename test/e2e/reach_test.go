package e2e

import (
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
)

func TestConfinedCloudNeedsOnlyRolesAndNamesItsSettings(t *testing.T) {
	s := newSite(t)
	other := site.New(t, s.Plane, binaries)
	account := s.Account("cloud")
	s.Allow(account.User, true, site.Rule("authentication.k8s.io,authorization.k8s.io", "tokenreviews,subjectaccessreviews", "create"))
	s.Allow(account.User, false, site.Rule("*", "*", "*"))
	other.Allow(account.User, false, site.Rule("", "configmaps", "list,watch"))
	cloud := s.CloudAs(s.Kubeconfig("cloud", s.Cluster.As(account.Token)),
		"--system-namespace="+s.Namespace, "--namespaces="+s.Namespace+","+other.Namespace, "--resources=configmaps,nodes,*.apps")
	edge := s.Edge(cloud, "edge")

	for _, in := range []*site.Site{s, other} {
		w := s.Watch(edge.API, in.Path("configmaps"))
		in.ConfigMap("a")
		s.Do(edge.API, http.MethodPost, in.Path("configmaps"), `{"metadata":{"name":"b"}}`)
		s.Do(edge.API, http.MethodDelete, in.Path("configmaps/a"), "")
		s.ExpectNames(edge.API, in.Path("configmaps"), "b")
		s.ExpectEvents(w, "ADDED a", "ADDED b", "DELETED a")
	}
	s.Get(edge.API, "/apis/apps/v1/namespaces/"+s.Namespace+"/deployments")
	for _, c := range []struct{ method, uri, setting string }{
		{http.MethodGet, "/api/v1/namespaces/default/configmaps", "--namespaces"},
		{http.MethodGet, "/api/v1/namespaces/default/configmaps/a", "--namespaces"},
		{http.MethodGet, "/api/v1/configmaps?watch=true", "--namespaces"},
		{http.MethodGet, "/api/v1/configmaps?shardSelector=x", "--namespaces"},
		{http.MethodGet, "/api/v1/nodes", "--namespaces"},
		{http.MethodDelete, "/api/v1/namespaces/default/configmaps/a", "--namespaces"},
		{http.MethodGet, s.Path("secrets"), "--resources"},
		{http.MethodGet, s.Path("pods/a/log"), "--resources"},
		{http.MethodDelete, s.Path("secrets/a"), "--resources"},
	} {
		s.ExpectStatus(edge.API.Do(t.Context(), c.method, c.uri, ""), http.StatusForbidden, c.setting)
	}

	// Such a cloud cannot watch all of RBAC, and still notices a lost right.
	reader := s.Account("reader")
	binding := s.Allow(reader.User, false, site.Rule("", "configmaps", "list,watch"))
	s.AwaitSame(edge.API.As(reader.Token), s.Path("configmaps"))
	w := s.Watch(edge.API.As(reader.Token), s.Path("configmaps"))
	s.Delete(binding)
	s.Until("the watch to end", w.Ended)

	// It may not impersonate either, which must not cost the plain endpoint its reads.
	s.Allow("system:node:"+edge.Name, false, site.Rule("", "configmaps", "*"))
	s.AwaitSame(edge.Plain, s.Path("configmaps"))
	s.Get(edge.Plain.With("Accept", tableAccept), s.Path("configmaps"))
	s.ExpectStatus(edge.Plain.Do(t.Context(), http.MethodDelete, s.Path("configmaps/b"), ""), http.StatusForbidden, "permission to impersonate")
}

const tableAccept = "application/json;as=Table;v=v1;g=meta.k8s.io"

func TestControllersThatAreOffSaySoAndLeaveTheRestWorking(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud("--controllers=*,-forwarding,-node-status,-token-cleaner,-autonomy,-node-labels,-edge-upgrades")
	edge := s.Edge(cloud, "edge")
	s.ConfigMap("a")
	s.ExpectStatus(edge.API.Do(t.Context(), http.MethodDelete, s.Path("configmaps/a"), ""), http.StatusForbidden, `"forwarding"`, "--controllers")
	tables := s.Watch(edge.API.With("Accept", tableAccept), s.Path("configmaps"))
	s.ConfigMap("b")
	s.Until("both rows", func() bool { return len(tables.Changes()) == 2 && tables.Changes()[1].Get("rows.0.cells.0").Str == "b" })
	s.ExpectNames(s.Cluster, "/apis/coordination.k8s.io/v1/namespaces/"+s.SystemNamespace()+"/leases", "")
	awaitListed(s, cloud, edge.Name, "unknown", 0)

	writer := s.Edge(s.Cloud("--controllers=forwarding"), "writer")
	s.Do(writer.API, http.MethodDelete, s.Path("configmaps/a"), "")
	s.ExpectStatus(writer.API.Get(t.Context(), s.Path("configmaps")), http.StatusForbidden, `"views"`, "--controllers")
}
