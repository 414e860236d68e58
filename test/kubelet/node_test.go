//go:build linux && node

package kubelet

import (
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const strategic = "application/strategic-merge-patch+json"

// node is an edge, and the test as its kubelet.
type node struct {
	*site.Site
	*relay.Edge
	kubeconfig string
	kubelet    api.Client
}

func newSite(t *testing.T) *site.Site {
	t.Parallel()
	return site.New(t, plane, binaries)
}

// newNode is the usual setting: a cloud that may do anything, and one node.
func newNode(t *testing.T, flags ...string) *node {
	s := newSite(t)
	return startNode(s, s.Cloud(), "shop", flags...)
}

// startEdge does not register the node.
func startEdge(s *site.Site, cloud *relay.Cloud, name string, flags ...string) *node {
	s.T.Helper()
	n := &node{Site: s, kubeconfig: filepath.Join(s.Dir, name+".conf")}
	n.Edge = s.Edge(cloud, name, append(flags, "--kubelet-kubeconfig="+n.kubeconfig, "--link-local-address="+linkLocal)...)
	n.kubelet = n.clientWith(n.config())
	return n
}

func startNode(s *site.Site, cloud *relay.Cloud, name string, flags ...string) *node {
	s.T.Helper()
	n := startEdge(s, cloud, name, flags...)
	s.Eventually("the node to register", func() error {
		return n.kubelet.Do(s.T.Context(), http.MethodPost, "/api/v1/nodes", fmt.Sprintf(`{"metadata":{"name":%q}}`, n.Name)).Err()
	})
	s.Get(n.kubelet, n.podsPath())
	s.Get(n.kubelet, "/api/v1/services")
	return n
}

func (n *node) config() *rest.Config {
	config, err := clientcmd.BuildConfigFromFlags("", n.kubeconfig)
	n.Must(err)
	return config
}

func (n *node) clientWith(config *rest.Config) api.Client {
	client, err := rest.HTTPClientFor(config)
	n.Must(err)
	return api.Client{URL: config.Host, HTTP: client}
}

func (n *node) podsPath() string { return "/api/v1/pods?fieldSelector=spec.nodeName%3D" + n.Name }

// podAddress is where pods reach the edge.
func (n *node) podAddress() string {
	_, port, err := net.SplitHostPort(strings.TrimPrefix(n.API.URL, "https://"))
	n.Must(err)
	return net.JoinHostPort(linkLocal, port)
}

// pod makes one on the node, with JSON members for its labels and its spec, and returns its UID when the kubelet has it.
func (n *node) pod(name, labels, spec string) string {
	n.T.Helper()
	uid := n.Create(n.Path("pods"), `{"metadata":{"name":%q,"labels":{%s}},"spec":{%s"nodeName":%q,
		"containers":[{"name":"c","image":"i","env":[{"name":"OWN","value":"1"}],"ports":[{"name":"web","containerPort":8080}]}]}}`, name, labels, spec, n.Name).Get("metadata.uid").Str
	n.AwaitCode(n.kubelet, n.Path("pods/"+name), http.StatusOK)
	n.Until("the kubelet to list the pod", func() bool { return strings.Contains(string(n.Get(n.kubelet, n.podsPath()).Body), uid) })
	return uid
}

// report patches a pod's status as a kubelet does.
func (n *node) report(pod, address string, ready bool) api.Answer {
	condition := map[bool]string{true: "True", false: "False"}[ready]
	return n.kubelet.With("Content-Type", strategic).Do(n.T.Context(), http.MethodPatch, n.Path("pods/"+pod+"/status"), fmt.Sprintf(
		`{"status":{"phase":"Running","podIP":%q,"podIPs":[{"$patch":"replace"},{"ip":%[1]q}],
		"conditions":[{"type":"Ready","status":%[2]q},{"type":"ContainersReady","status":%[2]q}]}}`, address, condition))
}

// token asks for a pod's token, with JSON members for the request's spec.
func (n *node) token(account, pod, uid, spec string) api.Answer {
	return n.kubelet.Do(n.T.Context(), http.MethodPost, n.Path("serviceaccounts/"+account+"/token"),
		fmt.Sprintf(`{"spec":{%s"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":%q,"uid":%q}}}`, spec, pod, uid))
}

func (n *node) mustToken(account, pod, uid, spec string) string {
	n.T.Helper()
	answer := n.token(account, pod, uid, spec)
	n.Must(answer.Err())
	return answer.Get("status.token").Str
}

// powerCut takes the link and then the edge, and starts that again.
func (n *node) powerCut() {
	n.T.Helper()
	n.Cut(n.Edge)
	n.Crash(n.Process)
}
