//go:build core

package core

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// behind is a cluster in which one server is every pod, service, node and aggregated API.
type behind struct {
	*site.Site
	edge *relay.Edge
	// roots are the paths below which the apiserver passes requests on to it.
	roots map[string]string
}

// newBehind has the handler serve all but discovery.
func newBehind(t *testing.T, handler http.Handler) behind {
	t.Parallel()
	const group, root = "behind.example.com", "/apis/behind.example.com/v1"
	backend := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == root:
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"%s/v1","resources":[{"name":"machines","kind":"Machine","verbs":["get","list","watch"]}]}`, group)
		case r.URL.Path == root+"/machines" && r.Method == http.MethodGet && !r.URL.Query().Has("watch"):
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"kind":"MachineList","apiVersion":"%s/v1","metadata":{"resourceVersion":"1"},"items":[]}`, group)
		case r.URL.Path == "/apis" || strings.HasPrefix(r.URL.Path, "/openapi"):
			http.NotFound(w, r)
		case strings.HasSuffix(r.URL.Path, "/ready"):
		default:
			handler.ServeHTTP(w, r)
		}
	}))
	backend.Config.ErrorLog = log.New(io.Discard, "", 0)
	backend.StartTLS()
	t.Cleanup(backend.Close)
	s := site.New(t, nil, binaries, "--egress-selector-config-file="+egressTo(t, backend.Listener.Addr().String()))

	// The apiserver proxies to no loopback address. Nothing dials this one, as the egress proxy takes each connection to the backend.
	const address = "192.0.2.1"
	s.Create("/api/v1/nodes", `{"metadata":{"name":"n"},"status":{"addresses":[{"type":"InternalIP","address":%q}]}}`, address)
	createPod(s, "p", "n")
	s.Patch(s.Path("pods/p/status"), `{"status":{"podIP":%q,"podIPs":[{"ip":%[1]q}]}}`, address)
	s.Create(s.Path("services"), `{"metadata":{"name":"s"},"spec":{"ports":[{"port":443}]}}`)
	pod := fmt.Sprintf(`"targetRef":{"kind":"Pod","name":"p","namespace":%q}`, s.Namespace)
	s.Create(s.Path("endpoints"), `{"metadata":{"name":"s"},"subsets":[{"addresses":[{"ip":%q,%s}],"ports":[{"port":443}]}]}`, address, pod)
	s.Create("/apis/discovery.k8s.io/v1/namespaces/"+s.Namespace+"/endpointslices", `{"metadata":{"name":"s","labels":{"kubernetes.io/service-name":"s"}},
		"addressType":"IPv4","endpoints":[{"addresses":[%q],"conditions":{"ready":true},%s}],"ports":[{"name":"","port":443}]}`, address, pod)
	s.Create(s.Path("services"), `{"metadata":{"name":"api"},"spec":{"type":"ExternalName","externalName":"localhost"}}`)
	_, port, _ := net.SplitHostPort(backend.Listener.Addr().String())
	s.Create("/apis/apiregistration.k8s.io/v1/apiservices", `{"metadata":{"name":"v1.%s"},"spec":{"group":%[1]q,"version":"v1","groupPriorityMinimum":100,
		"versionPriority":1,"insecureSkipTLSVerify":true,"service":{"namespace":%q,"name":"api","port":%s}}}`, group, s.Namespace, port)
	b := behind{Site: s, roots: map[string]string{
		"pod": s.Path("pods/https:p:443/proxy"), "service": s.Path("services/https:s:443/proxy"),
		"node": "/api/v1/nodes/n/proxy", "aggregated": root + "/machines/m/console",
	}}
	for _, root := range b.roots {
		s.AwaitCode(s.Cluster, root+"/ready", http.StatusOK)
	}
	b.edge = s.Edge(s.Cloud(), "edge")
	return b
}

// egressTo returns the apiserver's configuration for a proxy that connects it to one address, whichever it asks for.
func egressTo(t *testing.T, address string) string {
	// A socket's path must be short.
	dir, err := os.MkdirTemp("", "egress")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket, config := filepath.Join(dir, "socket"), filepath.Join(dir, "egress.json")
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { //nolint:errcheck // it ends with the listener
		backend, err := net.Dial("tcp", address)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer backend.Close()
		apiserver, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer apiserver.Close()
		fmt.Fprint(apiserver, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			defer backend.Close()
			_, _ = io.Copy(backend, apiserver)
		}()
		_, _ = io.Copy(apiserver, backend)
	}))
	text := fmt.Appendf(nil, `{"apiVersion":"apiserver.k8s.io/v1beta1","kind":"EgressSelectorConfiguration",
		"egressSelections":[{"name":"cluster","connection":{"proxyProtocol":"HTTPConnect","transport":{"uds":{"udsName":%q}}}}]}`, socket)
	if err := os.WriteFile(config, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return config
}

// edgeThrough returns an edge whose cloud takes a handler for the apiserver.
func edgeThrough(s *site.Site, handler http.Handler) *relay.Edge {
	front := httptest.NewUnstartedServer(handler)
	front.EnableHTTP2 = true
	front.StartTLS()
	s.T.Cleanup(front.Close)
	return s.Edge(s.CloudAs(s.Kubeconfig("cloud", api.New(front.URL, s.Cluster.Token)), "--namespaces="+s.Namespace), "edge")
}

func toApiserver(s *site.Site) http.Handler {
	target, err := url.Parse(s.Cluster.URL)
	s.Must(err)
	return &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport: api.New(s.Cluster.URL, "").HTTP.Transport, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
	}
}
