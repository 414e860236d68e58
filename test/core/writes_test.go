package core

import (
	"net/http"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestDeletionIsReadBackWhenTheCloudMayNoLongerList(t *testing.T) {
	s := newQuietSite(t)
	g, account := newGateway(s), s.Account("cloud")
	s.Allow(account.User, true, site.Rule("", "configmaps", "get,watch"), site.Rule("", "secrets,namespaces,nodes", "*"),
		site.Rule("apiextensions.k8s.io,apiregistration.k8s.io,authentication.k8s.io,authorization.k8s.io,coordination.k8s.io,rbac.authorization.k8s.io", "*", "*"))
	mayList := s.Allow(account.User, false, site.Rule("", "configmaps", "list"))
	s.AwaitCode(s.Cluster.As(account.Token), s.Path("configmaps"), http.StatusOK)
	edge := s.Edge(s.CloudAs(g.kubeconfig(s, account.Token), "--namespaces="+s.Namespace), "edge")
	for _, name := range []string{"a", "b", "c"} {
		s.ConfigMap(name)
	}
	follow(s, edge.API, s.Path("configmaps"))
	s.Delete(mayList)
	s.AwaitCode(s.Cluster.As(account.Token), s.Path("configmaps"), http.StatusForbidden)
	// Otherwise the event would mostly be there before the answer, by luck.
	g.delayWatches(500 * time.Millisecond)

	s.Do(edge.API, http.MethodDelete, s.Path("configmaps/a"), "")
	s.ExpectStatus(edge.API.Get(t.Context(), s.Path("configmaps/a")), http.StatusNotFound)
	s.Do(edge.API, http.MethodDelete, s.Path("configmaps/b"), "")
	s.ExpectNames(edge.API, s.Path("configmaps"), "c")
	s.Do(edge.API, http.MethodDelete, s.Path("configmaps"), "")
	s.ExpectNames(edge.API, s.Path("configmaps"), "")
}

func TestWriteOutsideAViewsSelectorLeavesItServedAfterACrashOffline(t *testing.T) {
	t.Parallel()
	for state, idleTime := range map[string]string{"dormant": "300ms", "live": "1h"} {
		t.Run(state, func(t *testing.T) {
			s, edge := newRelay(t, "--view-idle-time="+idleTime)
			selected := s.Path("configmaps?labelSelector=in")
			s.ConfigMap("inside", `"in":"yes"`)
			for _, write := range []struct{ method, uri, body string }{
				{http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"outside"}}`},
				{http.MethodPatch, s.Path("configmaps/outside"), `{"data":{"value":"second"}}`},
				{http.MethodDelete, s.Path("configmaps/outside"), ""},
			} {
				s.Mend(edge)
				s.ExpectNames(edge.API, selected, "inside")
				s.AwaitView(edge, selected, state)
				// The view has a change to commit, and that is older than the write.
				s.SetValue("inside", write.method)
				s.Do(edge.API, write.method, write.uri, write.body)
				crashOffline(s, edge)
				s.ExpectNames(edge.API, selected, "inside")
				s.Get(edge.API, s.Path("configmaps/inside"))
			}
		})
	}
}

// newBacklog has a live view of the ConfigMaps that needs about ten seconds to catch up.
func newBacklog(t *testing.T) (*site.Site, *relay.Edge) {
	s, edge := newRelay(t)
	follow(s, edge.API, s.Path("configmaps"))
	edge.Link.Set(slowLink)
	s.Bulk("configmaps", "backlog", 22, 20_000)
	return s, edge
}

func TestWriteIsAcknowledgedOnlyWhenALiveViewWithABacklogHasIt(t *testing.T) {
	s, edge := newBacklog(t)
	s.Do(edge.API, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"written"}}`)
	crashOffline(s, edge)
	expectSame(s, edge.API, s.Path("configmaps"))
}

func TestWriteWhoseLinkDiesBehindABacklogIsNotAcknowledged(t *testing.T) {
	s, edge := newBacklog(t)
	answered := make(chan api.Answer, 1)
	go func() {
		answered <- edge.API.Do(t.Context(), http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"written"}}`)
	}()
	s.AwaitCode(s.Cluster, s.Path("configmaps/written"), http.StatusOK)
	// The apiserver's answer does not queue behind the backlog, so by then it has reached the node.
	enough := edge.Link.Bytes() + 100_000
	s.Until("more of the backlog to cross", func() bool { return edge.Link.Bytes() > enough })
	s.Cut(edge)
	s.ExpectStatus(<-answered, http.StatusServiceUnavailable, "outcome", "unknown")
	s.Get(edge.API, s.Path("configmaps"))
}
