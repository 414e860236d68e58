//go:build linux && node

package node

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
	"github.com/metarelay/metarelay/test/internal/site"
)

func sorted(values []gjson.Result) (texts []string) {
	for _, value := range values {
		texts = append(texts, value.Str)
	}
	slices.Sort(texts)
	return texts
}

func (s shop) slicesPath(service string) string {
	return "/apis/discovery.k8s.io/v1/namespaces/" + s.Namespace + "/endpointslices?labelSelector=kubernetes.io/service-name=" + service
}

// readySlices returns the ready addresses on the node that a server has in a Service's EndpointSlices.
func (s shop) readySlices(server api.Client, service string) []string {
	s.T.Helper()
	return sorted(s.Get(server, s.slicesPath(service)).
		Get(fmt.Sprintf(`items.#.endpoints|@flatten|#(nodeName==%q)#|#(conditions.ready==true)#.addresses.0`, s.Name)).Array())
}

// asDNS is the edge as CoreDNS calls it. It lasts until the power is cut.
func (s shop) asDNS() api.Client {
	s.T.Helper()
	return s.node.Edge(s.Create("/api/v1/namespaces/kube-system/serviceaccounts/coredns/token", `{}`).Get("status.token").Str)
}

func (s shop) createService(name, app, spec string) {
	s.T.Helper()
	s.Create(s.Path("services"), `{"metadata":{"name":%q},"spec":{%s"selector":{"app":%q},"ports":[{"port":80,"targetPort":%s}]}}`, name, spec, app, probe.Port)
}

const (
	scale = "scale"
	// scales is a headless Service of the same pods.
	scales = "scales"
	// firstProbes is the time in which a kubelet starts and probes CoreDNS.
	firstProbes = 15 * time.Second
)

func testOfflineEndpointsAndEvents(s shop) {
	s.createService(scale, scale, "")
	s.createService(scales, scale, `"clusterIP":"None",`)
	s.createDeployment(workload{app: scale})
	pods := s.awaitPods(scale, 2)
	first, second := pods[0], pods[1]
	dns := s.asDNS()
	s.awaitServedBy(dns, first, second)
	s.cut()
	s.AwaitLink(s.node, false)

	unready := period{from: time.Now()}
	recoverFirst := s.tell(first.Name, probe.UnreadySuffix)
	s.awaitServedBy(dns, second)
	recoverFirst()
	s.awaitServedBy(dns, first, second)
	unready.until = time.Now()

	reviveSecond := s.tell(second.Name, probe.DeadSuffix)
	s.awaitServedBy(dns, first)
	// The stored slices have both as ready.
	s.shell("systemctl kill --signal=KILL " + realnode.EdgeUnit + "; systemctl restart " + realnode.EdgeUnit)
	s.awaitServedBy(dns, first)
	reviveSecond()

	restart := period{from: s.cyclePower()}
	back := s.awaitBack(s.podsThatRan(restart.from), restart.from)
	restart.until = time.Now()
	// Each pod now differs from the cluster's copy, so this kubelet reports it before it has probed it.
	s.shell("systemctl restart kubelet")
	// An Event that was stamped on arrival must fall outside the period, too.
	time.Sleep(firstProbes)
	s.expectUndisturbed(back, till)
	s.mend()
	s.awaitRejoin()
	s.awaitEvent(first, "Unhealthy", unready)
	s.awaitEvent(first, "Started", restart)

	s.Delete(s.deploymentPath(scale))
	s.awaitPods(scale, 0)
}

// awaitServedBy waits until the node has just these pods behind scale and scales, wherever a client may look.
func (s shop) awaitServedBy(dns api.Client, pods ...corev1.Pod) {
	s.T.Helper()
	want := s.addressesOf(pods...)
	for place, addresses := range map[string]func() []string{
		"the EndpointSlices": func() []string { return s.readySlices(dns, scale) },
		"the Endpoints": func() []string {
			return sorted(dns.Get(s.T.Context(), s.Path("endpoints?fieldSelector=metadata.name="+scale)).Get("items.0.subsets.#.addresses|@flatten|#.ip").Array())
		},
		"the headless name": func() []string {
			return sorted(s.ask(s.nameOf(till), http.MethodGet, "/lookup/"+scales, "").Get("@this").Array())
		},
		"kube-proxy's rules": func() []string { return s.proxiedTo(scale) },
	} {
		s.Await(fmt.Sprintf("%s to have %s", place, names(pods)), func() error { return expectSame(addresses(), want) })
	}
}

// proxiedTo returns the addresses that kube-proxy picks from for a Service.
func (s shop) proxiedTo(service string) (addresses []string) {
	for line := range strings.Lines(s.proxyRules()) {
		if !strings.Contains(line, "numgen") {
			continue
		}
		for _, target := range strings.Split(line, "/"+service+"/tcp/__")[1:] {
			address, _, _ := strings.Cut(target, "/")
			addresses = append(addresses, address)
		}
	}
	slices.Sort(addresses)
	return addresses
}

type period struct{ from, until time.Time }

// awaitEvent waits until the cluster has an Event about a pod that was last seen in a period.
func (s shop) awaitEvent(pod corev1.Pod, reason string, p period) {
	s.T.Helper()
	s.Await(fmt.Sprintf("an Event %s from between %s and %s", reason, clock(p.from), clock(p.until)), func() error {
		times := s.Get(s.Cluster.Cluster, s.Path("events?fieldSelector=involvedObject.name="+pod.Name+",reason="+reason)).Get("items.#.lastTimestamp").Array()
		return site.Expect(slices.ContainsFunc(times, func(t gjson.Result) bool {
			return !t.Time().Before(p.from.Truncate(time.Second)) && !t.Time().After(p.until)
		}), "there are some from %s", times)
	})
}

// testSites has a Service and a label of its own, so that no till is sent to another shop.
func testSites(s, other shop) {
	const service, label = "menu", "example.com/region"
	s.createService(service, web, "")
	own := s.addressesOf(s.awaitPods(web, 2)...)
	all := slices.Sorted(slices.Values(slices.Concat(own, other.addressesOf(other.awaitPods(web, 2)...))))
	dns := s.asDNS()
	expect := func(when string, want []string) {
		s.T.Helper()
		s.Await("the endpoints "+when, func() error {
			listed := sorted(s.Get(dns, s.slicesPath(service)).Get("items.#.endpoints|@flatten|#.addresses.0").Array())
			return errors.Join(expectSame(listed, want), expectSame(s.proxiedTo(service), want))
		})
	}
	place := func(in shop, region string) {
		s.Patch("/api/v1/nodes/"+in.Name, `{"metadata":{"labels":{%q:%q}}}`, label, region)
	}
	place(s, "north")
	place(other, "south")
	expect("with no annotation", all)
	s.Patch(s.Path("services/"+service), `{"metadata":{"annotations":{"metarelay.io/topology":%q}}}`, label)
	expect("of one site", own)
	place(other, "north")
	expect("once the other node is in the site", all)
	place(s, "east")
	expect("once this node has left it", own)
	s.Patch(s.Path("services/"+service), `{"metadata":{"annotations":null}}`)
	expect("once the annotation has gone", all)
	s.Delete(s.Path("services/" + service))
}
