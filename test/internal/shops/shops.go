// Package shops is a Service with endpoints on the nodes of several shops, for the tests of sites.
package shops

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

// Label is the one that tells a node's shop.
const Label = "example.com/shop"

// Shops makes the objects in a test's namespace.
type Shops struct{ *site.Site }

// Slices is the path of the test's EndpointSlices.
func (s Shops) Slices() string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + s.Namespace + "/endpointslices"
}

// NodePath is that of a node's Node.
func (s Shops) NodePath(node string) string { return "/api/v1/nodes/" + s.NodeName(node) }

// unique keeps other tests' nodes out of a shop.
func (s Shops) unique(shop string) string { return shop + "." + s.Namespace }

// Node makes one. An edge of that name must have joined before.
func (s Shops) Node(node, shop string) {
	s.T.Helper()
	s.Create("/api/v1/nodes", `{"metadata":{"name":%q,"labels":{%q:%q}}}`, s.NodeName(node), Label, s.unique(shop))
}

// Move puts a node into another shop.
func (s Shops) Move(node, shop string) {
	s.T.Helper()
	s.Patch(s.NodePath(node), `{"metadata":{"labels":{%q:%q}}}`, Label, s.unique(shop))
}

// Service makes one that is confined to shops.
func (s Shops) Service(name string) {
	s.T.Helper()
	s.Create(s.Path("services"), `{"metadata":{"name":%q,"annotations":{"metarelay.io/topology":%q}},"spec":{"clusterIP":"None"}}`, name, Label)
}

// Annotate sets a Service's annotation to a JSON value.
func (s Shops) Annotate(name, value string) {
	s.T.Helper()
	s.Patch(s.Path("services/"+name), `{"metadata":{"annotations":{"metarelay.io/topology":%s}}}`, value)
}

// SetEndpoints writes a Service's EndpointSlice and Endpoints as kubectl apply would. Each endpoint is N@NODE, or N alone, for the address 10.99.0.N.
func (s Shops) SetEndpoints(name string, endpoints ...string) {
	s.T.Helper()
	var inSlice, inSubset []string
	for _, endpoint := range endpoints {
		number, node, placed := strings.Cut(endpoint, "@")
		if placed {
			node = fmt.Sprintf(`,"nodeName":%q`, s.NodeName(node))
		}
		inSlice = append(inSlice, fmt.Sprintf(`{"addresses":["10.99.0.%s"]%s}`, number, node))
		inSubset = append(inSubset, fmt.Sprintf(`{"ip":"10.99.0.%s"%s}`, number, node))
	}
	s.apply(s.Slices(), name, fmt.Sprintf(`"addressType":"IPv4","endpoints":[%s]`, strings.Join(inSlice, ",")))
	s.apply(s.Path("endpoints"), name, fmt.Sprintf(`"subsets":[{"addresses":[%s],"ports":[{"port":80}]}]`, strings.Join(inSubset, ",")))
}

func (s Shops) apply(collection, name, members string) {
	s.T.Helper()
	object := fmt.Sprintf(`{"metadata":{"name":%q,"labels":{%q:%[1]q},"annotations":{%[3]q:%q}},%s}`,
		name, discoveryv1.LabelServiceName, corev1.LastAppliedConfigAnnotation, members, members)
	if !s.Cluster.Do(s.T.Context(), http.MethodPatch, collection+"/"+name, object).OK() {
		s.Create(collection, "%s", object)
	}
}

var address = regexp.MustCompile(`10\.99\.0\.(\d)`)

// Addresses returns the last digit of each address in a text of any format, in order and once.
func Addresses(text []byte) string {
	var digits []string
	for _, match := range address.FindAllSubmatch(text, -1) {
		digits = append(digits, string(match[1]))
	}
	slices.Sort(digits)
	return strings.Join(slices.Compact(digits), " ")
}

// Informed is what the handlers of stock informers have been told, as in kube-proxy.
type Informed struct {
	shops Shops

	mu   sync.Mutex
	seen map[string]string
}

// Inform starts informers of EndpointSlices and Endpoints that never resync.
func (s Shops) Inform(c api.Client) *Informed {
	s.T.Helper()
	i, config := &Informed{shops: s, seen: map[string]string{}}, c.Config()
	config.ContentType = runtime.ContentTypeProtobuf
	factory := informers.NewSharedInformerFactoryWithOptions(kubernetes.NewForConfigOrDie(config), 0, informers.WithNamespace(s.Namespace))
	for _, informer := range []cache.SharedIndexInformer{factory.Discovery().V1().EndpointSlices().Informer(), factory.Core().V1().Endpoints().Informer()} {
		_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: i.note, UpdateFunc: i.noteUpdate})
		s.Must(err)
	}
	ctx, stop := context.WithCancel(s.T.Context())
	factory.Start(ctx.Done())
	s.T.Cleanup(func() { stop(); factory.Shutdown() })
	return i
}

// noteUpdate takes an unchanged version for a resync. An informer passes that on to a handler only at times.
func (i *Informed) noteUpdate(old, next any) {
	before, _ := meta.Accessor(old)
	after, _ := meta.Accessor(next)
	if before.GetResourceVersion() != after.GetResourceVersion() {
		i.note(next)
	}
}

func (i *Informed) note(object any) {
	i.mu.Lock()
	defer i.mu.Unlock()
	switch o := object.(type) {
	case *discoveryv1.EndpointSlice:
		i.seen["endpointslices/"+o.Name] = Addresses([]byte(o.String()))
	case *corev1.Endpoints: //nolint:staticcheck // clusters still serve them
		i.seen["endpoints/"+o.Name] = Addresses([]byte(o.String()))
	}
}

// Await waits until the handlers have last seen these addresses in both objects of a Service.
func (i *Informed) Await(name, want string) {
	i.shops.T.Helper()
	for _, key := range []string{"endpointslices/" + name, "endpoints/" + name} {
		i.shops.Eventually("the handler of "+key, func() error {
			i.mu.Lock()
			defer i.mu.Unlock()
			got, seen := i.seen[key]
			return site.Expect(seen && got == want, "it has seen %q (%t), not %q", got, seen, want)
		})
	}
}
