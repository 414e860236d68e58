//go:build linux && node

package kubelet

import (
	"encoding/json"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// routes is what the handlers of a stock informer have been told. Like kube-proxy's, they miss an update whose version has not changed.
type routes struct {
	*site.Site
	// path leads to the addresses in an object.
	path string

	mu       sync.Mutex
	byObject map[string][]string
	// history has each state that differed from the last.
	history []string
}

const (
	readyInSlice     = "endpoints.#(conditions.ready==true)#.addresses.0"
	readyInEndpoints = "subsets.#.addresses.#.ip|@flatten"
)

func (n *node) follow(program, path string, pick func(informers.SharedInformerFactory) cache.SharedIndexInformer) *routes {
	config := n.API.Config()
	config.UserAgent, config.ContentType = program+"/v1.34.3 (linux/amd64)", runtime.ContentTypeProtobuf
	client, err := kubernetes.NewForConfig(config)
	n.Must(err)
	// Each watch is resumed many times in a test.
	brief := informers.WithTweakListOptions(func(o *metav1.ListOptions) { o.TimeoutSeconds = new(int64(2)) })
	factory := informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithNamespace(n.Namespace), brief)
	r := &routes{Site: n.Site, path: path, byObject: map[string][]string{}}
	_, err = pick(factory).AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: r.put, UpdateFunc: r.update})
	n.Must(err)
	factory.Start(n.T.Context().Done())
	n.T.Cleanup(factory.Shutdown)
	return r
}

func (n *node) followSlices(program string) *routes {
	return n.follow(program, readyInSlice, func(f informers.SharedInformerFactory) cache.SharedIndexInformer {
		return f.Discovery().V1().EndpointSlices().Informer()
	})
}

func (r *routes) update(old, object any) {
	before, _ := old.(metav1.Object)
	after, _ := object.(metav1.Object)
	if before.GetResourceVersion() != after.GetResourceVersion() {
		r.put(object)
	}
}

func (r *routes) put(object any) {
	text, _ := json.Marshal(object) // the API's own types
	r.mu.Lock()
	defer r.mu.Unlock()
	var addresses []string
	for _, address := range gjson.GetBytes(text, r.path).Array() {
		addresses = append(addresses, address.Str)
	}
	r.byObject[gjson.GetBytes(text, "metadata.name").Str] = addresses
	all := slices.Concat(slices.Collect(maps.Values(r.byObject))...)
	slices.Sort(all)
	r.history = slices.Compact(append(r.history, strings.Join(slices.Compact(all), " ")))
}

func (r *routes) states() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.history)
}

type readers []*routes

func (all readers) await(want string) {
	for _, r := range all {
		r.T.Helper()
		r.Eventually("the addresses "+want, func() error {
			states := r.states()
			return site.Expect(len(states) > 0 && states[len(states)-1] == want, "%s has had %q", r.path, states)
		})
	}
}

func (n *node) slicesPath() string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + n.Namespace + "/endpointslices"
}

func (n *node) awaitSlices(c api.Client, want string) {
	n.T.Helper()
	n.Eventually("the slices to have "+want, func() error {
		got := n.Get(c, n.slicesPath()).Get("items.#." + readyInSlice + "|@flatten").Raw
		return site.Expect(got == want, "they have %s", got)
	})
}

const app = `"app":"till"`

func (n *node) service() {
	n.Create(n.Path("services"), `{"metadata":{"name":"till"},"spec":{"selector":{%s},"ports":[{"port":80,"targetPort":"web"}]}}`, app)
}

func TestServicesFollowTheKubeletThroughAnOutageAndTheRejoin(t *testing.T) {
	n := newNode(t)
	s := n.Site
	n.service()
	n.pod("one", app, "")
	s.Must(n.report("one", "10.0.0.1", true).Err())
	n.awaitSlices(n.API, `["10.0.0.1"]`)
	all := readers{n.followSlices("kube-proxy"), n.followSlices("CoreDNS"), n.follow("CoreDNS", readyInEndpoints, func(f informers.SharedInformerFactory) cache.SharedIndexInformer {
		return f.Core().V1().Endpoints().Informer()
	})}
	all.await("10.0.0.1")
	proxy := n.API.With("User-Agent", "kube-proxy/v1")
	s.AwaitSame(proxy, n.slicesPath())
	s.AwaitSame(proxy, s.Path("endpoints"))
	// A rollout has got so far that the node has the next pod, and the cluster has not heard of its start.
	n.pod("two", app, "")

	n.powerCut()
	for _, step := range []struct {
		pod, address string
		ready        bool
		want         string
	}{
		{"one", "10.0.0.5", false, ""}, {"one", "10.0.0.5", true, "10.0.0.5"}, {"two", "10.0.0.6", true, "10.0.0.5 10.0.0.6"},
		{"one", "10.0.0.5", false, "10.0.0.6"}, {"one", "10.0.0.7", true, "10.0.0.6 10.0.0.7"},
	} {
		s.ExpectStatus(n.report(step.pod, step.address, step.ready), http.StatusServiceUnavailable)
		all.await(step.want)
	}
	n.awaitSlices(n.API, `["10.0.0.1"]`)
	var seen []int
	for _, r := range all {
		seen = append(seen, len(r.states()))
	}

	// Neither a restart of the edge, nor the cluster's word that the pods of a silent node are not ready, changes anything.
	s.Crash(n.Process)
	s.Do(s.Cluster.With("Content-Type", strategic), http.MethodPatch, s.Path("pods/one/status"), `{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`)
	n.awaitSlices(s.Cluster, `[]`)
	s.Mend(n.Edge)
	n.awaitSlices(n.API, `[]`)
	s.Must(n.report("one", "10.0.0.7", true).Err())
	s.Must(n.report("two", "10.0.0.6", true).Err())
	s.AwaitSame(proxy, n.slicesPath())
	s.Delete(s.Path("pods/two"))
	all.await("10.0.0.7")
	for i, r := range all {
		if since := r.states()[seen[i]:]; len(since) != 1 {
			t.Errorf("%s went through %q", r.path, since)
		}
	}
}

func TestClustersNotReadyDoesNotReachAProxyAfterTheEdgeHasRestarted(t *testing.T) {
	n := newNode(t)
	s := n.Site
	n.service()
	n.pod("one", app, "")
	s.Must(n.report("one", "10.0.0.1", true).Err())
	n.awaitSlices(n.API, `["10.0.0.1"]`)
	s.Crash(n.Process)
	s.Do(s.Cluster.With("Content-Type", strategic), http.MethodPatch, s.Path("pods/one/status"), `{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`)
	n.awaitSlices(n.API, `[]`)
	n.awaitSlices(n.API.With("User-Agent", "kube-proxy/v1"), `["10.0.0.1"]`)
}

func TestWatchResumesWithWhatTheKubeletSaidBetweenTwoWatches(t *testing.T) {
	n := newNode(t)
	s, proxy := n.Site, n.API.With("User-Agent", "kube-proxy/v1")
	n.service()
	n.pod("one", app, "")
	s.Must(n.report("one", "10.0.0.1", true).Err())
	n.awaitSlices(n.API, `["10.0.0.1"]`)
	listed := s.Get(proxy, n.slicesPath())
	s.Cut(n.Edge)
	n.report("one", "10.0.0.2", true)
	n.awaitSlices(proxy, `["10.0.0.2"]`)
	from := api.Query(n.slicesPath(), "resourceVersion=%d", listed.Version())
	events := s.ExpectEvents(s.Watch(proxy, from), "MODIFIED "+listed.Get("items.0.metadata.name").Str)
	if got := events[0].Get(readyInSlice).Raw; got != `["10.0.0.2"]` {
		t.Errorf("the event has %s", got)
	}
	// Such a version means nothing to a reader without the overlay, or to a later process.
	s.ExpectStatus(n.API.Get(t.Context(), api.Query(from, "watch=true")), http.StatusGone)
	s.Crash(n.Process)
	s.ExpectExpired(s.Watch(proxy, from))
}

func TestOverlaysHoldForWhatTheNodeHasToForward(t *testing.T) {
	n := newNode(t, "--disk-budget=1Mi")
	s := n.Site
	n.service()
	n.pod("one", app, "")
	s.Must(n.report("one", "10.0.0.1", true).Err())
	s.CreateMany(n.slicesPath(), 8, func(i int) string {
		return `{"metadata":{"generateName":"large-","annotations":{"a":"` + site.Noise(string(rune('a'+i)), 200<<10) + `"}},"addressType":"IPv4"}`
	})
	proxy := readers{n.followSlices("kube-proxy")}
	proxy.await("10.0.0.1")
	// NodeRestriction refuses this, so only the overlay can tell of it.
	refused := n.kubelet.With("Content-Type", strategic).Do(t.Context(), http.MethodPatch, s.Path("pods/one/status"),
		`{"metadata":{"labels":{"new":"label"}},"status":{"podIP":"10.0.0.2","podIPs":[{"$patch":"replace"},{"ip":"10.0.0.2"}]}}`)
	s.ExpectStatus(refused, http.StatusForbidden)
	proxy.await("10.0.0.2")
	if view := s.View(n.Edge, n.slicesPath()); view.Get("objects").Int() > 0 {
		t.Errorf("the node holds %s", view)
	}
}
