package overlay

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/edge/internal/pods"
)

var here = Node{Name: "shop", Address: netip.MustParseAddrPort("169.254.20.51:10551"), CA: []byte("NODE\n")}

const webPort = `"ports":[{"name":"","protocol":"TCP","port":8080}]`

func localPod(name, address string, change func(*pods.Pod)) *pods.Pod {
	p := &pods.Pod{
		Namespace: "ns", Name: name, UID: "uid-" + name, Labels: map[string]string{"app": "till"}, Status: pods.Status{Ready: true},
		NamedPorts: map[pods.PortName]int32{{Name: "web", Protocol: corev1.ProtocolTCP}: 8080},
	}
	for text := range strings.FieldsSeq(address) {
		p.Addresses = append(p.Addresses, netip.MustParseAddr(text))
	}
	if change != nil {
		change(p)
	}
	return p
}

func factsOf(spec string, local ...*pods.Pod) *facts {
	table := newServiceTable()
	table.Clear()
	table.Put(fmt.Appendf(nil, `{"metadata":{"namespace":"ns","name":"till"},"spec":{%s"ports":[{"protocol":"TCP","port":80,"targetPort":"web"}]}}`, spec))
	table.Publish()
	return gather(table.published.Load(), &pods.State{Loaded: true, Pods: local}, nil)
}

const selects = `"selector":{"app":"till"},`

func endpointOn(node, pod, address string, ready bool) string {
	return fmt.Sprintf(`{"addresses":[%q],"conditions":{"ready":%t,"serving":%[2]t,"terminating":false},
		"targetRef":{"kind":"Pod","namespace":"ns","name":%q,"uid":"uid-%[3]s"},"nodeName":%q,"zone":"z"}`, address, ready, pod, node)
}

func sliceOf(version uint64, name, rest string, endpoints ...string) []byte {
	return fmt.Appendf(nil, `{"kind":"EndpointSlice","apiVersion":"discovery.k8s.io/v1","metadata":{"name":%q,"namespace":"ns","resourceVersion":"%d",
		"labels":{"kubernetes.io/service-name":"till","endpointslice.kubernetes.io/managed-by":%q}},"addressType":"IPv4","endpoints":[%s],%s,"future":1}`,
		name, version, sliceController, strings.Join(endpoints, ","), rest)
}

func TestSliceHasThisNodesPodsAsTheKubeletSeesThem(t *testing.T) {
	remote, local := endpointOn("other", "far", "10.1.0.1", false), endpointOn("shop", "a", "10.0.0.1", true)
	usual := sliceOf(1, "s", webPort, remote, local)
	const far, unchanged = `["10.1.0.1",false,false,"z"]`, "unchanged"
	for name, c := range map[string]struct {
		facts *facts
		slice []byte
		want  string
	}{
		"agrees":       {factsOf(selects, localPod("a", "10.0.0.1", nil)), usual, unchanged},
		"new address":  {factsOf(selects, localPod("a", "10.0.0.9", nil)), usual, `[` + far + `,["10.0.0.9",true,true,"z"]] [8080]`},
		"terminating":  {factsOf(selects, localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Terminating = true })), usual, `[` + far + `,["10.0.0.1",false,true,"z"]] [8080]`},
		"ended":        {factsOf(selects, localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Ended = true })), usual, `[` + far + `] [8080]`},
		"no address":   {factsOf(selects, localPod("a", "", nil)), usual, `[` + far + `] [8080]`},
		"gone":         {factsOf(selects), usual, `[` + far + `] [8080]`},
		"not selected": {factsOf(selects, localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Labels = nil })), usual, `[` + far + `] [8080]`},
		"same name":    {factsOf(selects, localPod("a", "10.0.0.2", func(p *pods.Pod) { p.UID = "next" })), usual, `[` + far + `,["10.0.0.2",true,true]] [8080]`},
		"dual stack":   {factsOf(selects, localPod("a", "fd00::1 10.0.0.1", nil)), usual, unchanged},
		"published anyway": {
			factsOf(selects+`"publishNotReadyAddresses":true,`, localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Ready = false })), usual, `[` + far + `,["10.0.0.1",true,false,"z"]] [8080]`,
		},
		"placeholder":        {factsOf(selects, localPod("a", "10.0.0.1", nil)), sliceOf(1, "s", `"ports":null`), `[["10.0.0.1",true,true]] [8080]`},
		"other ports":        {factsOf(selects, localPod("b", "10.0.0.2", nil)), sliceOf(1, "s", `"ports":[{"port":9}]`, remote), unchanged},
		"no selector":        {factsOf(""), usual, unchanged},
		"another's slice":    {factsOf(selects), []byte(strings.Replace(string(usual), sliceController, "mesh", 1)), unchanged},
		"pods are not known": {gather(&factsOf(selects).services, &pods.State{}, nil), usual, unchanged},
	} {
		got := unchanged
		if changed := here.correctSlice(c.facts, c.slice); changed != nil {
			got = gjson.GetBytes(changed, "endpoints.#.[addresses.0,conditions.ready,conditions.serving,zone]").Raw + " " + gjson.GetBytes(changed, "ports.#.port").Raw
			if !strings.HasSuffix(string(changed), `"future":1}`) {
				t.Errorf("%s: a field is lost from %s", name, changed)
			}
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestEndpointsHaveThisNodesPodsAsTheKubeletSeesThem(t *testing.T) {
	const usual = `{"metadata":{"namespace":"ns","name":"till"},"subsets":[{"addresses":[{"ip":"10.1.0.1","nodeName":"other"},
		{"ip":"10.0.0.1","nodeName":"shop","targetRef":{"kind":"Pod","name":"a"}}],"ports":[{"port":8080,"protocol":"TCP"}]}]}`
	for _, c := range []struct {
		pod          *pods.Pod
		object, want string
	}{
		{localPod("a", "10.0.0.1", nil), usual, ""},
		{localPod("a", "10.0.0.2", nil), usual, `[[["10.1.0.1","10.0.0.2"],[8080]]]`},
		{localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Ready = false }), usual, `[[["10.1.0.1"],["10.0.0.1"],[8080]]]`},
		{localPod("a", "10.0.0.1", func(p *pods.Pod) { p.Terminating = true }), usual, `[[["10.1.0.1"],[8080]]]`},
		{localPod("b", "10.0.0.2", nil), `{"metadata":{"namespace":"ns","name":"till"}}`, `[[["10.0.0.2"],[8080]]]`},
	} {
		changed := here.correctEndpoints(factsOf(selects, c.pod), []byte(c.object))
		if got := gjson.GetBytes(changed, "subsets.#.[addresses.#.ip,notReadyAddresses.#.ip,ports.#.port]").Raw; got != c.want {
			t.Errorf("with %+v: got %s, want %s", c.pod, got, c.want)
		}
	}
}

func TestOnlyKubeadmsKubeconfigForKubeProxyIsLedToTheNode(t *testing.T) {
	const ownCA = "    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt\n"
	for _, c := range []struct{ namespace, text, want string }{
		{"kube-system", ownCA + "    server: https://cp:6443\n  name: x", ownCA + "    server: https://169.254.20.51:10551\n  name: x"},
		{"kube-system", "    certificate-authority: /etc/ca\n    server: https://cp:6443", ""},
		{"shop", ownCA + "    server: https://cp:6443", ""},
	} {
		changed := here.changeConfigMap(nil, fmt.Appendf(nil, `{"metadata":{"namespace":%q,"name":"kube-proxy"},"data":{"kubeconfig.conf":%q}}`, c.namespace, c.text))
		if got := gjson.GetBytes(changed, `data.kubeconfig\.conf`).Str; got != c.want {
			t.Errorf("got %q, want %q", got, c.want)
		}
	}
}

func TestReservedAddressIsHiddenHoweverItIsSpelled(t *testing.T) {
	f := &facts{reserved: []netip.Addr{netip.MustParseAddr("192.0.2.7"), netip.MustParseAddr("2001:db8::7")}}
	changed := hideReserved(f, []byte(`{"spec":{"externalIPs":["192.000.002.007","::ffff:192.0.2.7","2001:DB8:0::7","192.0.2.8"]}}`))
	if got := string(changed); got != `{"spec":{"externalIPs":["192.0.2.8"]}}` {
		t.Errorf("got %s", got)
	}
}

func TestClusterOfIPv6KeepsItsOwnService(t *testing.T) {
	if changed := here.leadServiceHere(nil, []byte(`{"metadata":{"namespace":"default","name":"kubernetes"},"spec":{"clusterIP":"fd00::1"}}`)); changed != nil {
		t.Errorf("got %s", changed)
	}
}
