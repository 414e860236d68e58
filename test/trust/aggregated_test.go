package trust

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// aggregate registers a server of projects that shows a service account only the project of its own name.
func aggregate(s *site.Site, projects ...string) (group, path string) {
	group = s.Namespace + ".example.com"
	root := "/apis/" + group + "/v1"
	mux := http.NewServeMux()
	mux.HandleFunc("GET "+root, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"%s/v1","resources":[{"name":"projects","kind":"Project","verbs":["get","list","watch"]}]}`, group)
	})
	mux.HandleFunc("GET "+root+"/projects", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Query().Has("sendInitialEvents") {
			w.WriteHeader(http.StatusUnprocessableEntity)
			return
		}
		if r.URL.Query().Has("watch") {
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
			return
		}
		account, confined := strings.CutPrefix(r.Header.Get("X-Remote-User"), "system:serviceaccount:"+s.Namespace+":")
		var items []string
		for _, name := range projects {
			if !confined || name == account {
				items = append(items, fmt.Sprintf(`{"metadata":{"name":%q,"uid":%[1]q,"resourceVersion":"1"}}`, name))
			}
		}
		fmt.Fprintf(w, `{"kind":"ProjectList","apiVersion":"%s/v1","metadata":{"resourceVersion":"1"},"items":[%s]}`, group, strings.Join(items, ","))
	})
	server := httptest.NewTLSServer(mux)
	s.T.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	s.Create(s.Path("services"), `{"metadata":{"name":"projects"},"spec":{"type":"ExternalName","externalName":"localhost"}}`)
	s.Create("/apis/apiregistration.k8s.io/v1/apiservices", `{"metadata":{"name":"v1.%s"},"spec":{"group":%[1]q,"version":"v1","groupPriorityMinimum":100,"versionPriority":1,
		"insecureSkipTLSVerify":true,"service":{"namespace":%q,"name":"projects","port":%s}}}`, group, s.Namespace, port)
	s.AwaitCode(s.Cluster, root+"/projects", http.StatusOK)
	return group, root + "/projects"
}

func TestAggregatedAPIShowsEachCallerTheirOwnUnlessItIsNamed(t *testing.T) {
	s := newSite(t)
	group, projects := aggregate(s, "ann", "bob")
	ann := s.Account("ann")
	s.Allow(ann.User, true, site.Rule(group, "projects", site.ReadAll))
	s.AwaitCode(s.Cluster.As(ann.Token), projects, http.StatusOK)

	edge := s.Edge(s.Cloud(), "edge")
	s.ExpectNames(edge.API, projects, "ann bob")
	s.ExpectNames(edge.API.As(ann.Token), projects, "ann")
	s.Cut(edge)
	s.ExpectStatus(edge.API.As(ann.Token).Get(t.Context(), projects), http.StatusServiceUnavailable)

	holding := s.Edge(s.Cloud("--relay-aggregated-groups="+group), "holding")
	s.ExpectNames(holding.API, projects, "ann bob")
	s.Cut(holding)
	s.ExpectNames(holding.API, projects, "ann bob")
}

func TestForwardedWatchOfARevokedTokenEnds(t *testing.T) {
	s, edge := newRelay(t)
	group, projects := aggregate(s, "ann")
	token := opaqueToken(s, "user")
	s.Allow(s.Namespace+"user", true, site.Rule(group, "projects", site.ReadAll))
	s.AwaitCode(s.Cluster.As(token), projects, http.StatusOK)
	w := s.Watch(edge.API.As(token), projects)
	hook.Authenticate(token, webhook.As("", webhook.Deny))
	awaitEnd(s, w)
}
