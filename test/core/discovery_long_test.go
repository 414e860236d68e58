//go:build core

package core

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	asAggregated    = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
	definitionsPath = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	apiServicesPath = "/apis/apiregistration.k8s.io/v1/apiservices"
)

// discoveryFront stands between a cloud and the apiserver, and sees the cloud's own reads of discovery.
type discoveryFront struct {
	// polls counts the reads of /apis.
	polls atomic.Int64

	// While retryAfter is set they are refused. early counts those that come before it is over.
	mu         sync.Mutex
	retryAfter time.Duration
	until      time.Time
	early      int
}

func newDiscoveryFront(s *site.Site) (*discoveryFront, *relay.Cloud) {
	front, g := &discoveryFront{}, newGateway(s)
	g.meddle(front.filter)
	return front, s.CloudAs(g.kubeconfig(s, s.Cluster.Token))
}

func (f *discoveryFront) filter(w http.ResponseWriter, r *http.Request) (answered bool) {
	if r.URL.Path != "/apis" {
		return false
	}
	f.polls.Add(1)
	pause := f.refuse()
	if pause == 0 {
		return false
	}
	w.Header().Set("Retry-After", fmt.Sprint(pause.Seconds()))
	http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
	return true
}

func (f *discoveryFront) throttle(retryAfter time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.retryAfter = retryAfter
}

func (f *discoveryFront) refuse() time.Duration {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Now().Before(f.until) {
		f.early++
	}
	if f.retryAfter > 0 {
		f.until = time.Now().Add(f.retryAfter)
	}
	return f.retryAfter
}

func (f *discoveryFront) tooEarly() int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.early
}

// newOwnCluster is for a test that other tests' CRDs would disturb, or that would disturb them.
func newOwnCluster(t *testing.T) *site.Site {
	t.Parallel()
	return site.New(t, nil, binaries)
}

func definitionOf(group, resource string, versions ...string) string {
	var list []string
	for i, version := range versions {
		list = append(list, fmt.Sprintf(`{"name":%q,"served":true,"storage":%v,"schema":{"openAPIV3Schema":{"type":"object"}}}`, version, i == 0))
	}
	return fmt.Sprintf(`{"apiVersion":"apiextensions.k8s.io/v1","kind":"CustomResourceDefinition","metadata":{"name":"%[2]s.%[1]s"},
		"spec":{"group":%[1]q,"scope":"Namespaced","names":{"plural":%[2]q,"kind":"A%[2]s","singular":"a%[2]s"},"versions":[%[3]s]}}`, group, resource, strings.Join(list, ","))
}

// shows fails unless each form of discovery has exactly these resources of a group, each as VERSION/RESOURCE.
func shows(s *site.Site, c api.Client, group string, want ...string) error {
	var plain, aggregated []string
	for _, version := range s.Get(c.With("Accept", asAggregated), "/apis").Get(fmt.Sprintf("items.#(metadata.name==%q).versions", group)).Array() {
		for _, resource := range version.Get("resources.#.resource").Array() {
			aggregated = append(aggregated, version.Get("version").Str+"/"+resource.Str)
		}
	}
	for _, version := range s.Get(c, "/apis").Get(fmt.Sprintf("groups.#(name==%q).versions.#.version", group)).Array() {
		for _, resource := range c.Get(s.T.Context(), "/apis/"+group+"/"+version.Str).Get("resources.#.name").Array() {
			plain = append(plain, version.Str+"/"+resource.Str)
		}
	}
	slices.Sort(plain)
	slices.Sort(aggregated)
	return site.Expect(slices.Equal(plain, want) && slices.Equal(aggregated, want), "plain discovery has %q and aggregated %q, want %q", plain, aggregated, want)
}

func TestDiscoveryIsReadWithoutTheLinkOrTheApiserver(t *testing.T) {
	s := newOwnCluster(t)
	s.CRD("mice")
	front, cloud := newDiscoveryFront(s)
	edge := s.Edge(cloud, "edge")
	paths := []string{"/version", "/api", "/apis", "/api/v1"}
	for _, group := range s.Get(edge.API, "/apis").Get("groups").Array() {
		paths = append(paths, "/apis/"+group.Get("name").Str)
		for _, version := range group.Get("versions.#.groupVersion").Array() {
			paths = append(paths, "/apis/"+version.Str)
		}
	}
	// The node's own start is over when it has asked for its certificate.
	s.Until("the node's certificate request", func() bool {
		return s.Get(s.Cluster, "/apis/certificates.k8s.io/v1/certificatesigningrequests").Get("items.0.status.conditions").Exists()
	})

	edge.Link.Set(faultlink.Conditions{Delay: 300 * time.Millisecond})
	bytesBefore, pollsBefore, reads := edge.Link.Bytes(), front.polls.Load(), int64(0)
	compare := func(accept, path string) {
		got, want := s.Get(edge.API.With("Accept", accept), path), s.Get(s.Cluster.With("Accept", accept), path)
		if string(got.Body) != string(want.Body) || got.Header.Get("Warning") != "" {
			t.Errorf("%s: got %s %q, want %s", path, got, got.Header.Get("Warning"), want)
		}
		reads++
	}
	for _, slash := range []string{"", "/"} {
		compare(asAggregated, "/api"+slash)
		compare(asAggregated+",application/json", "/apis"+slash)
		for _, path := range paths {
			compare("application/json", path+slash)
		}
	}
	// Heartbeats and the cloud's own polls go on meanwhile. A round trip takes over 60 bytes.
	if used, polls := edge.Link.Bytes()-bytesBefore, front.polls.Load()-pollsBefore; used > 10*reads || polls > reads/10 {
		t.Errorf("%d reads took %d bytes of the link, and %d reads of the apiserver's groups", reads, used, polls)
	}
}

func TestDiscoveryShowsAWriteThroughTheNodeAtOnce(t *testing.T) {
	s := newOwnCluster(t)
	edge := s.Edge(s.Cloud(), "edge")
	s.Get(edge.API, "/apis")
	for _, accept := range []string{"application/json", "application/yaml", "application/vnd.kubernetes.protobuf"} {
		group, writer := accept[len(accept)-4:]+".example.com", edge.API.With("Accept", accept)
		s.Do(writer, http.MethodPost, definitionsPath, definitionOf(group, "mice", "v1"))
		s.Must(shows(s, edge.API, group, "v1/mice"))
		s.Do(edge.API, http.MethodPost, "/apis/"+group+"/v1/namespaces/"+s.Namespace+"/mice", `{"apiVersion":"`+group+`/v1","kind":"Amice","metadata":{"name":"m"}}`)
		s.Do(writer, http.MethodPost, definitionsPath, definitionOf(group, "rats", "v1"))
		s.Must(shows(s, edge.API, group, "v1/mice", "v1/rats"))
		s.Do(writer, http.MethodPatch, definitionsPath+"/rats."+group, definitionOf(group, "rats", "v1", "v2"))
		s.Must(shows(s, edge.API, group, "v1/mice", "v1/rats", "v2/rats"))
		s.Do(writer, http.MethodDelete, definitionsPath+"/rats."+group, "")
		s.Must(shows(s, edge.API, group, "v1/mice"))
	}
	// The apiserver would compress this answer.
	large := strings.Replace(definitionOf("large.example.com", "mice", "v1"), `"type"`, `"description":"`+strings.Repeat("long ", 40_000)+`","type"`, 1)
	s.Do(edge.API.With("Accept-Encoding", "gzip"), http.MethodPost, definitionsPath, large)
	s.Must(shows(s, edge.API, "large.example.com", "v1/mice"))
	listed := func() bool { return s.Get(edge.API, "/apis").Get(`groups.#(name=="service.example.com")`).Exists() }
	s.Do(edge.API, http.MethodPost, apiServicesPath, apiServiceOf(s, "service.example.com", "443"))
	if !listed() {
		t.Error("a new APIService is not listed")
	}
	s.Do(edge.API, http.MethodDelete, apiServicesPath+"/v1.service.example.com", "")
	if listed() {
		t.Error("a deleted APIService is still listed")
	}
	s.ExpectStatus(edge.API.Do(t.Context(), http.MethodPost, definitionsPath, definitionOf("json.example.com", "mice", "v1")), http.StatusConflict)
}

func apiServiceOf(s *site.Site, group, port string) string {
	return fmt.Sprintf(`{"metadata":{"name":"v1.%s"},"spec":{"group":%[1]q,"version":"v1","groupPriorityMinimum":100,"versionPriority":1,
		"insecureSkipTLSVerify":true,"service":{"namespace":%q,"name":"aggregated","port":%s}}}`, group, s.Namespace, port)
}

func TestDiscoveryFollowsTheClusterThoughAggregatedAPIsHang(t *testing.T) {
	s := newOwnCluster(t)
	edge := s.Edge(s.Cloud(), "edge")
	s.Get(edge.API, "/apis")
	// The server passes the apiserver's check of its health, and answers nobody else.
	var waiting atomic.Int64
	server := httptest.NewTLSServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.UserAgent() == "metarelay-cloud" {
			waiting.Add(1)
			<-r.Context().Done()
		}
	}))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String())
	s.Create(s.Path("services"), `{"metadata":{"name":"aggregated"},"spec":{"type":"ExternalName","externalName":"localhost"}}`)
	// Waiting for each in turn would take longer than the test's patience.
	const hanging = 40
	s.CreateMany(apiServicesPath, hanging, func(i int) string { return apiServiceOf(s, fmt.Sprintf("hangs%d.example.com", i), port) })
	s.Until("the cloud to meet them", func() bool { return waiting.Load() > 0 })

	const group = "example.com"
	follows := func(want ...string) {
		t.Helper()
		s.Eventually("discovery", func() error { return shows(s, edge.API, group, want...) })
	}
	s.Create(definitionsPath, "%s", definitionOf(group, "mice", "v1"))
	follows("v1/mice")
	s.Create(definitionsPath, "%s", definitionOf(group, "rats", "v1", "v2"))
	follows("v1/mice", "v1/rats", "v2/rats")
	s.Delete(definitionsPath + "/mice." + group)
	follows("v1/rats", "v2/rats")
	if groups := s.Get(edge.API, "/apis"); groups.Get(`groups.#(name%"hangs*")#|#`).Int() != hanging || groups.Header.Get("Audit-Id") != "" {
		t.Errorf("the node's own copy lacks APIServices: %s", groups)
	}
}

func TestCloudWhoseDiscoveryIsThrottledWaitsAndServes(t *testing.T) {
	s := newOwnCluster(t)
	front, cloud := newDiscoveryFront(s)
	edge := s.Edge(cloud, "edge")
	s.Get(edge.API, "/apis")
	front.throttle(20 * time.Second)
	s.Until("the node to leave discovery to the apiserver", func() bool {
		s.Get(cloud.Admin, "/readyz")
		return s.Get(edge.API, "/apis").Header.Get("Audit-Id") != ""
	})
	s.Create(definitionsPath, "%s", definitionOf("example.com", "mice", "v1"))
	s.Eventually("the CRD", func() error { return shows(s, edge.API, "example.com", "v1/mice") })
	s.Do(edge.API, http.MethodPost, definitionsPath, definitionOf("example.com", "rats", "v1"))
	late := s.Edge(cloud, "late")
	s.Get(late.API, "/apis")
	s.Get(late.API, s.Path("configmaps"))
	s.Get(cloud.Admin, "/readyz")

	front.throttle(0)
	for _, node := range []*relay.Edge{edge, late} {
		s.Until("the node to answer again", func() bool { return s.Get(node.API, "/apis").Header.Get("Audit-Id") == "" })
		s.Cut(node)
		s.Must(shows(s, node.API, "example.com", "v1/mice", "v1/rats"))
	}
	if early := front.tooEarly(); early > 0 {
		t.Errorf("the cloud came back too early %d times", early)
	}
}

// expectSameOffline reads a document, cuts the link at once, and reads it again.
func expectSameOffline(s *site.Site, edge *relay.Edge, document string) {
	s.T.Helper()
	online := s.Get(edge.API, document)
	s.Cut(edge)
	if offline := s.Get(edge.API, document); string(offline.Body) != string(online.Body) {
		s.T.Errorf("offline it is %s, and online it was %s", offline, online)
	}
}

func TestNewGroupThatWasAnsweredOnlineIsThereOfflineThoughTheCloudIsSlow(t *testing.T) {
	s := newSite(t)
	apiserver, upstream := s.ClusterBehindLink()
	cloud := s.CloudAs(s.Kubeconfig("cloud", apiserver))
	edge := s.Edge(cloud, "edge")
	s.Get(edge.API, "/apis/apps/v1")

	// A look at the cluster's discovery takes several requests in a row, and a forwarded read only one.
	upstream.Set(faultlink.Conditions{Delay: 125 * time.Millisecond})
	expectSameOffline(s, edge, "/apis/"+s.CRD("mice").Group+"/v1")
}

// The apiserver publishes a new group in steps, and a poll may come between them.
func TestNewGroupThatWasAnsweredOnlineIsThereOfflineThoughTheCloudSawHalfOfIt(t *testing.T) {
	s := newSite(t)
	group := "mice." + s.Namespace + ".example.com"
	document := "/apis/" + group + "/v1"
	aggregatedBefore := s.Get(s.Cluster.With("Accept", asAggregated), "/apis").Body
	g := newGateway(s)
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.URL.Path == document:
			http.NotFound(w, r)
			return true
		case r.URL.Path == "/apis" && strings.Contains(r.Header.Get("Accept"), asAggregated):
			w.Header().Set("Content-Type", asAggregated)
			_, _ = w.Write(aggregatedBefore) // the cloud polls again
			return true
		}
		return false
	})
	edge := s.Edge(s.CloudAs(g.kubeconfig(s, s.Cluster.Token)), "edge")
	s.CRD("mice")
	s.AwaitCode(s.Cluster, document, http.StatusOK)
	s.Until("the node to list the group", func() bool {
		return s.Get(edge.API, "/apis").Get(fmt.Sprintf("groups.#(name==%q)", group)).Exists()
	})
	g.stopMeddling()
	expectSameOffline(s, edge, document)
}
