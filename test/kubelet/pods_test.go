//go:build linux && node

package kubelet

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/site"
)

const apiserverService = "/api/v1/namespaces/default/services/kubernetes"

const rootsVolume = `"volumes":[{"name":"ca","configMap":{"name":"kube-root-ca.crt"}}],`

// mountedCA is what a pod on the node finds in its ca.crt.
func (n *node) mountedCA() string {
	n.pod("on-"+n.Name, "", rootsVolume)
	n.AwaitCode(n.kubelet, n.Path("configmaps/kube-root-ca.crt"), http.StatusOK)
	return n.Get(n.kubelet, n.Path("configmaps?fieldSelector=metadata.name%3Dkube-root-ca.crt")).Get(`items.0.data.ca\.crt`).Str
}

func (n *node) handshake(ca, name string) error {
	config := &tls.Config{RootCAs: x509.NewCertPool(), ServerName: name}
	config.RootCAs.AppendCertsFromPEM([]byte(ca))
	conn, err := (&tls.Dialer{Config: config}).DialContext(n.T.Context(), "tcp", n.podAddress())
	if err != nil {
		return err
	}
	return conn.Close()
}

func TestPodsTrustTheirOwnNodeUnderTheAPIServersNamesWithoutASigner(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud("--controllers=*,-serving-certificates")
	a, b := startNode(s, cloud, "a"), startNode(s, cloud, "b")
	spec := s.Get(a.kubelet, apiserverService).Get("spec")
	if got := net.JoinHostPort(spec.Get("clusterIP").Str, spec.Get("ports.0.port").Raw); got != a.podAddress() {
		t.Errorf("pods are sent to %s, not to %s", got, a.podAddress())
	}
	ofA, ofB := a.mountedCA(), b.mountedCA()
	cluster, err := os.ReadFile(plane.CAFile)
	s.Must(err)
	if !strings.HasPrefix(ofA, string(cluster)) {
		t.Errorf("the cluster's CA is missing from %s", ofA)
	}
	a.powerCut()
	s.Get(a.kubelet, apiserverService)
	for _, name := range []string{linkLocal, "10.96.0.1", "kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local", "kubernetes.default.svc.shop.example"} {
		if err := a.handshake(ofA, name); err != nil {
			t.Errorf("a pod does not trust its node as %s: %v", name, err)
		}
		if a.handshake(ofB, name) == nil {
			t.Errorf("another node's pod trusts it as %s", name)
		}
	}
	if a.handshake(ofA, "bank.example") == nil {
		t.Error("the node passes for any name")
	}
	// Pods that read these see the cluster's.
	for _, uri := range []string{"/api/v1/namespaces/default/services", s.Path("configmaps")} {
		s.AwaitSame(b.API, uri)
		s.AwaitSame(b.API.With("User-Agent", "kubelet/v1"), uri)
	}
}

func TestPodThatHasOnlyTheClustersCAStillTrustsTheLinkLocalAddress(t *testing.T) {
	n := newNode(t)
	cluster, err := os.ReadFile(plane.CAFile)
	n.Must(err)
	n.Eventually("the signed certificate", func() error { return n.handshake(string(cluster), linkLocal) })
}

func TestPodThatOptsOutIsGivenTheServicesOwnAddress(t *testing.T) {
	n := newNode(t)
	n.pod("out", `"metarelay.io/enabled":"false"`, "")
	n.pod("usual", "", "")
	pods := n.Get(n.kubelet, n.podsPath()).Get("items.#.spec.containers.0.env").Array()
	for name, want := range map[string]string{"KUBERNETES_SERVICE_HOST": "10.96.0.1", "KUBERNETES_SERVICE_PORT": "443", "OWN": "1"} {
		if got := pods[0].Get(fmt.Sprintf("#(name==%q).value", name)).Str; got != want {
			t.Errorf("%s is %q, not %q", name, got, want)
		}
	}
	if len(pods[1].Array()) != 1 {
		t.Errorf("another pod has %s", pods[1])
	}
}

func TestKubernetesServiceLeadsKubeProxyAloneToTheNode(t *testing.T) {
	n := newNode(t)
	const slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
	n.Create(slices, `{"metadata":{"name":"kubernetes","labels":{"kubernetes.io/service-name":"kubernetes"}},"addressType":"IPv4",
		"endpoints":[{"addresses":["198.18.0.2"]},{"addresses":["198.18.0.3"]}],"ports":[{"name":"https","port":6443}]}`)
	slice := n.Get(n.API.With("User-Agent", "kube-proxy/v1"), slices+"/kubernetes")
	if got := slice.Get("endpoints.#.addresses|@flatten").Raw + ":" + slice.Get("ports.0.port").Raw; got != strings.Replace(n.podAddress(), linkLocal, `["`+linkLocal+`"]`, 1) {
		t.Errorf("kube-proxy gets %s", slice)
	}
	n.AwaitSame(n.API, slices)
	n.AwaitSame(n.API.With("User-Agent", "CoreDNS/1"), slices)
	n.AwaitSame(n.API.With("User-Agent", "kube-proxy/v1"), "/api/v1/namespaces/default/services")
}

func TestNoServiceClaimsTheCloudsAddressForKubeProxy(t *testing.T) {
	s := newSite(t)
	const address, other = "198.18.7.7", "198.18.7.8"
	s.Must(addAddress(address))
	cloud := s.Cloud()
	listener, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", address+":0")
	s.Must(err)
	link := faultlink.StartOn(listener, (&net.Dialer{}).DialContext, cloud.Address)
	t.Cleanup(link.Close)
	// The first address is the usual one. The node learns the second when it turns to it.
	n := startNode(s, cloud, "shop", "--cloud="+listener.Addr().String())
	s.Create(s.Path("services"), `{"metadata":{"name":"balanced"},"spec":{"type":"LoadBalancer","externalIPs":[%q,%q],"ports":[{"port":10010}]}}`, address, other)
	s.Patch(s.Path("services/balanced/status"), `{"status":{"loadBalancer":{"ingress":[{"ip":%q},{"hostname":"cloud.example"}]}}}`, address)
	proxy := n.API.With("User-Agent", "kube-proxy/v1")
	s.AwaitSame(proxy, s.Path("services"))
	watch := s.Watch(proxy, s.Path("services"))
	n.Link.Cut()
	event := s.ExpectEvents(watch, "ADDED balanced", "MODIFIED balanced")[1]
	want := fmt.Sprintf(`[[%q],[{"hostname":"cloud.example"}]]`, other)
	if got := event.Get("[spec.externalIPs,status.loadBalancer.ingress]").Raw; got != want {
		t.Errorf("kube-proxy gets %s, not %s", got, want)
	}
	s.AwaitSame(n.API, s.Path("services"))
	link.Cut()
	s.Crash(n.Process)
	s.Must(site.Expect(!strings.Contains(s.Get(proxy, s.Path("services")).Get("items.0.[spec,status]").Raw, address), "the address is back after a restart"))
}

func TestNodeWithoutTheFlagHasNoOverlays(t *testing.T) {
	n := newNode(t)
	s := n.Site
	s.Account("till")
	n.service()
	token := n.mustToken("till", "one", n.pod("one", app, withToken), `"expirationSeconds":3607,`)
	s.Must(n.report("one", "10.0.0.1", true).Err())
	n.awaitSlices(n.API, `["10.0.0.1"]`)
	s.Cut(n.Edge)
	n.report("one", "10.0.0.2", true)
	n.Args = append(n.Args, "--kubelet-kubeconfig=")
	s.Must(n.Stop())
	s.Start(n.Process)
	n.awaitSlices(n.API.With("User-Agent", "kube-proxy/v1"), `["10.0.0.1"]`)
	if answer := n.kubelet.Get(t.Context(), n.podsPath()); answer.OK() {
		t.Errorf("the kubeconfig still gets %s", answer)
	}
	if pinned := s.Get(n.Admin, "/status").Get("views.#(pinned==true)#").Array(); len(pinned) > 0 {
		t.Errorf("%s are pinned", pinned)
	}
	s.Must(n.Stop())
	files := s.Files(n.DataDir)
	if holding := files.Holding(token[strings.LastIndex(token, "."):]); len(holding) > 0 || files["tokens.key"] != nil {
		t.Errorf("%v still have a token, or its key is there", holding)
	}
}

func addAddress(text string) error {
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	return netlink.AddrReplace(loopback, &netlink.Addr{IPNet: netlink.NewIPNet(net.ParseIP(text))})
}

// redirect does to the connections to an address what kube-proxy does for a Service whose pods the node cannot reach.
func redirect(from net.IP) error {
	conn := &nftables.Conn{}
	table := conn.AddTable(&nftables.Table{Name: "proxy", Family: nftables.TableFamilyIPv4})
	chain := conn.AddChain(&nftables.Chain{Name: "output", Table: table, Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityNATDest})
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: 16, Len: 4},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: from.To4()},
		&expr.Immediate{Register: 1, Data: []byte{10, 244, 1, 3}},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(table.Family), RegAddrMin: 1},
	}})
	return conn.Flush()
}

func TestNodeJoinsThoughKubeProxyHasClaimedTheCloudsAddress(t *testing.T) {
	s := newSite(t)
	const address = "198.18.7.9"
	s.Must(errors.Join(addAddress(address), redirect(net.ParseIP(address))))
	cloud := s.Cloud()
	listener, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", address+":0")
	s.Must(err)
	t.Cleanup(faultlink.StartOn(listener, (&net.Dialer{}).DialContext, cloud.Address).Close)
	edge, err := binaries.NewEdgeDialing(t.Context(), s.Dir, cloud, listener.Addr().String(), s.NodeName("shop"), "--link-local-address="+linkLocal)
	s.Must(err)
	s.Watchover(edge.Process)
	s.Start(edge.Process)
	s.AwaitOnline(edge)
	s.Get(edge.API.As(s.Cluster.Token), s.Path("configmaps"))
	if _, err := (&net.Dialer{Timeout: time.Second}).DialContext(t.Context(), "tcp", listener.Addr().String()); err == nil {
		t.Error("the edge has left a rule behind, or nothing is redirected")
	}
}
