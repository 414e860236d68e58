//go:build core

package core

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	// ownSeconds is how long a pod of these tests tolerates an outage by itself.
	ownSeconds  = 8
	unreachable = "node.kubernetes.io/unreachable"
)

// newEvictingCluster has the cluster's own eviction by taints, and any more of its controllers.
func newEvictingCluster(t *testing.T, controllers string, flags ...string) *site.Site {
	t.Parallel()
	s := site.New(t, nil, binaries, fmt.Sprint("--default-unreachable-toleration-seconds=", ownSeconds), fmt.Sprint("--default-not-ready-toleration-seconds=", ownSeconds))
	s.ControllerManager("taint-eviction-controller"+controllers, flags...)
	return s
}

func bindPod(s *site.Site, name, node string, tolerations ...string) {
	s.T.Helper()
	s.Create(s.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"containers":[{"name":"main","image":"x"}],"tolerations":[%s]}}`, name, node, strings.Join(tolerations, ","))
}

// annotate takes the value as JSON.
func annotate(s *site.Site, node, value string) {
	s.T.Helper()
	s.Patch(site.NodePath(node), `{"metadata":{"annotations":{"metarelay.io/autonomy":%s}}}`, value)
}

func taint(s *site.Site, node string, since time.Time, keys ...string) {
	s.T.Helper()
	var taints []string
	for _, key := range keys {
		taints = append(taints, fmt.Sprintf(`{"key":%q,"effect":"NoExecute","timeAdded":%q}`, key, since.UTC().Format(time.RFC3339)))
	}
	s.Patch(site.NodePath(node), `{"spec":{"taints":[%s]}}`, strings.Join(taints, ","))
}

func awaitKept(s *site.Site, want bool, pods ...string) {
	s.T.Helper()
	for _, name := range pods {
		s.Eventually(fmt.Sprintf("%s to be kept: %v", name, want), func() error {
			pod := s.Get(s.Cluster, s.Path("pods/"+name))
			return site.Expect(pod.Get(`metadata.annotations.metarelay\.io/toleration-seconds`).Exists() == want, "it has %s", pod.Get("spec.tolerations"))
		})
	}
}

// Without a kubelet, a pod that was evicted stays for good as one that is being deleted.
func evicted(s *site.Site, name string) bool {
	s.T.Helper()
	return s.Get(s.Cluster, s.Path("pods/"+name)).Get("metadata.deletionTimestamp").Exists()
}

func awaitEvicted(s *site.Site, pods ...string) {
	s.T.Helper()
	for _, name := range pods {
		s.Until(name+" to be evicted", func() bool { return evicted(s, name) })
	}
}

// expectToStay waits until the cluster has evicted a pod without autonomy whose time began later.
func expectToStay(s *site.Site, pods ...string) {
	s.T.Helper()
	control := fmt.Sprint("control-", time.Now().UnixNano())
	s.Node(control)
	taint(s, control, time.Now(), unreachable)
	bindPod(s, control, control)
	awaitEvicted(s, control)
	for _, name := range pods {
		if evicted(s, name) {
			s.T.Errorf("%s was evicted", name)
		}
	}
}

func podWatches(s *site.Site) float64 {
	return s.Metric(s.Cluster, "apiserver_longrunning_requests", `resource="pods"`, `scope="cluster"`, `verb="WATCH"`)
}

func TestAutonomyKeepsPodsWhenTheClusterFindsTheirNodeUnreachable(t *testing.T) {
	s := newEvictingCluster(t, ",node-lifecycle-controller", "--node-monitor-period=500ms", "--node-monitor-grace-period=8s", "--node-eviction-rate=100")
	s.Cloud()
	for _, node := range []string{"online", "shop", "plain"} {
		s.Node(node)
	}
	annotate(s, "shop", `"30d"`)
	const blanket = `{"operator":"Exists","effect":"NoExecute","tolerationSeconds":5}`
	bindPod(s, "till", "shop")
	bindPod(s, "blanket", "shop", blanket)
	bindPod(s, "deleted", "shop")
	bindPod(s, "drained", "shop")
	bindPod(s, "plain", "plain")
	// The cluster taints no node while all are silent.
	beatUntil := func(what string, met func() bool) {
		s.Until(what, func() bool {
			s.Patch(site.NodePath("online")+"/status", `{"status":{"conditions":[{"type":"Ready","status":"True","lastHeartbeatTime":%q}]}}`, time.Now().UTC().Format(time.RFC3339))
			return met()
		})
	}
	beatUntil("the pod without autonomy to be evicted", func() bool { return evicted(s, "plain") })
	if node := s.Get(s.Cluster, site.NodePath("shop")); !node.Get(`spec.taints.#(effect=="NoExecute")`).Exists() {
		t.Fatalf("the node is not tainted: %s", node)
	}
	bindPod(s, "later", "shop")
	awaitKept(s, true, "later")
	bindPod(s, "plain-later", "plain")
	beatUntil("a later pod without autonomy to be evicted", func() bool { return evicted(s, "plain-later") })
	for _, name := range []string{"till", "blanket", "later", "deleted", "drained"} {
		if evicted(s, name) {
			t.Errorf("%s was evicted", name)
		}
	}

	s.Do(s.Cluster, http.MethodDelete, s.Path("pods/deleted"), "")
	s.Create(s.Path("pods/drained/eviction"), `{"apiVersion":"policy/v1","kind":"Eviction","metadata":{"name":"drained"}}`)
	awaitEvicted(s, "deleted", "drained")

	annotate(s, "shop", "null")
	beatUntil("the pods to be evicted without the annotation", func() bool { return evicted(s, "till") && evicted(s, "blanket") && evicted(s, "later") })
}

func TestAutonomyStopsAnEvictionThatIsScheduledAndEndsOnTime(t *testing.T) {
	// Eviction needs an index of pods that only other controllers make. This one leaves the test's taints alone.
	s := newEvictingCluster(t, ",daemonset")
	s.Cloud()
	s.Node("shop")
	bindPod(s, "till", "shop")
	bindPod(s, "patient", "shop", `{"key":"`+unreachable+`","operator":"Exists","effect":"NoExecute","tolerationSeconds":7200}`)
	bindPod(s, "impatient", "shop", `{"key":"`+unreachable+`","operator":"Exists","effect":"NoExecute","tolerationSeconds":1}`)
	s.Node("other")
	annotate(s, "other", `"1h"`)
	bindPod(s, "other", "other", `{"key":"example.com/repair","operator":"Exists","effect":"NoExecute","tolerationSeconds":1}`)
	awaitKept(s, true, "other")
	taint(s, "other", time.Now(), unreachable)
	expectToStay(s, "other")

	offline := time.Now()
	taint(s, "shop", offline, unreachable)
	awaitEvicted(s, "impatient")
	annotate(s, "shop", `"1h"`)
	awaitKept(s, true, "till")
	expectToStay(s, "till")

	taint(s, "other", time.Now(), unreachable, "example.com/repair")
	awaitEvicted(s, "other")

	autonomy := time.Since(offline).Round(time.Second) + (ownSeconds+5)*time.Second
	annotate(s, "shop", `"`+autonomy.String()+`"`)
	awaitEvicted(s, "till")
	// A taint's time is in whole seconds.
	if stayed := time.Since(offline); stayed < autonomy-time.Second {
		t.Errorf("the pod stayed for %s of %s", stayed, autonomy)
	}
	expectToStay(s, "patient")
}

func TestAutonomyCatchesUpAfterARestartAndReadsNoPodsUnlessItMust(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries)
	idle := podWatches(s)
	cloud := s.Cloud()
	s.Node("shop")
	bindPod(s, "till", "shop")
	before := s.Get(s.Cluster, s.Path("pods/till")).Get("spec.tolerations").Raw

	annotate(s, "shop", `"720h"`)
	awaitKept(s, true, "till")
	s.Until("the one watch of pods", func() bool { return podWatches(s) == idle+1 })
	annotate(s, "shop", `"a month"`)
	events := "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name=shop"
	s.Until("the Event", func() bool {
		return strings.Contains(s.Get(s.Cluster, events).Get("items.0.message").Str, `"a month": it is no duration`)
	})
	s.Node("depot")
	annotate(s, "depot", `"1h"`)
	bindPod(s, "scanner", "depot")
	awaitKept(s, true, "scanner", "till")
	if count := strings.Count(cloud.Output(), "a month"); count != 1 || s.Get(s.Cluster, events).Get("items.#").Int() != 1 {
		t.Errorf("the bad value is logged %d times, and the Events are %s", count, s.Get(s.Cluster, events))
	}

	s.Must(cloud.Stop())
	bindPod(s, "meanwhile", "depot")
	s.Start(cloud.Process)
	awaitKept(s, true, "meanwhile")

	s.Must(cloud.Stop())
	annotate(s, "shop", "null")
	annotate(s, "depot", "null")
	s.Start(cloud.Process)
	awaitKept(s, false, "till", "scanner", "meanwhile")
	if after := s.Get(s.Cluster, s.Path("pods/till")).Get("spec.tolerations").Raw; after != before {
		t.Errorf("the tolerations were %s, and are %s", before, after)
	}
	marker := "/apis/coordination.k8s.io/v1/namespaces/" + s.SystemNamespace() + "/leases/metarelay-autonomy"
	s.Until("the marker to go", func() bool { return s.Cluster.Get(t.Context(), marker).Code == http.StatusNotFound })
	s.Until("the watch of pods to end", func() bool { return podWatches(s) == idle })

	lists := func() float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `resource="pods"`, `scope="cluster"`, `verb="LIST"`)
	}
	asked := func() float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `resource="leases"`, `verb="GET"`, `code="404"`, `scope="resource"`)
	}
	s.Must(cloud.Stop())
	listed, askedBefore := lists(), asked()
	s.Start(cloud.Process)
	edge := s.Edge(cloud, "edge")
	s.Node(edge.Name)
	s.Until("the leader to have seen the Nodes, and no marker", func() bool {
		return asked() > askedBefore && strings.Contains(s.Get(s.Cluster, site.NodePath(edge.Name)).Get("metadata.labels").Raw, "metarelay-edge")
	})
	if lists() != listed || podWatches(s) != idle {
		t.Error("the cloud reads pods, though no Node is annotated")
	}
}

func TestAutonomyKeepsAFleetsPodsWithinTheRateLimit(t *testing.T) {
	t.Parallel()
	const nodes, pods, qps = 300, 600, 200
	s := site.New(t, nil, binaries)
	s.CreateMany("/api/v1/nodes", nodes, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":"n%d","annotations":{"metarelay.io/autonomy":"30d"}}}`, i)
	})
	s.CreateMany(s.Path("pods"), pods, func(i int) string {
		return fmt.Sprintf(`{"metadata":{"name":"p%d"},"spec":{"nodeName":"n%d","containers":[{"name":"main","image":"x"}]}}`, i, i%nodes)
	})
	calls := func(verb string) float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `resource="pods"`, `verb="`+verb+`"`)
	}
	began := time.Now()
	s.Cloud(fmt.Sprint("--kube-api-qps=", qps))
	s.Until("every pod to be changed", func() bool {
		time.Sleep(time.Second) // the metrics are long
		return calls("PATCH") >= pods
	})
	if rate := (calls("GET") + calls("PATCH")) / time.Since(began).Seconds(); rate > qps/2 {
		t.Errorf("the cloud made %.0f calls a second", rate)
	}
	if kept := s.Get(s.Cluster, s.Path("pods")).Get("items.#.metadata.annotations|#").Int(); kept != pods || calls("PATCH") != pods {
		t.Errorf("%d pods are kept, by %v patches", kept, calls("PATCH"))
	}
}
