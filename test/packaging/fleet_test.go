//go:build packaging

package packaging

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/site"
)

func podsOf(s *site.Site, component string) string {
	return "/api/v1/namespaces/" + s.SystemNamespace() + "/pods?labelSelector=app.kubernetes.io/component=" + component
}

func awaitLabel(s *site.Site, node, want string) {
	s.T.Helper()
	s.Eventually("the label of "+node, func() error {
		labels := s.Get(s.Cluster, site.NodePath(node)).Get("metadata.labels")
		return site.Expect(labels.Map()[edgeLabel].Str == want, "it has %s", labels)
	})
}

func TestChartKeepsTheCloudOffEveryNodeThatHasJoined(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.ControllerManager("deployment,replicaset")
	s.Scheduler()
	release := s.InstallChart("cloud.replicas=0")
	cloud := s.CloudAs(release.Kubeconfig, release.Args...)
	before, after, revoked, shared := s.NodeName("before"), s.NodeName("after"), s.NodeName("revoked"), s.NodeName("shared")
	s.Node(before)
	s.Node(shared, `"`+edgeLabel+`":"false"`)
	s.Node("other")
	s.Edge(cloud, "shared").Kill()
	s.Edge(cloud, "before").Kill()
	awaitLabel(s, before, "true")

	s.Join(cloud, "after")
	s.Join(cloud, "revoked")
	s.Command(cloud, "node", "revoke", revoked)
	s.Delete(site.NodePath(before))
	for _, node := range []string{before, after, revoked} {
		s.Node(node)
		awaitLabel(s, node, "true")
	}
	s.Patch(site.NodePath(after), `{"metadata":{"labels":{%q:null}}}`, edgeLabel)
	awaitLabel(s, after, "true")
	awaitLabel(s, shared, "false")
	awaitLabel(s, "other", "")

	// The replicas spread, so with five of them each node that may have one does.
	s.InstallChart("cloud.replicas=5", "edge.enabled=true", "edge.cloud={relay.example.com}")
	s.ExpectCloudOn(5, "other", shared)
	daemonSet := s.Get(s.Cluster, "/apis/apps/v1/namespaces/"+s.SystemNamespace()+"/daemonsets/metarelay-edge")
	if strings.Contains(daemonSet.Get("spec").Raw, edgeLabel) {
		t.Errorf("the DaemonSet goes by the cloud's label: %s", daemonSet)
	}
}

func TestReplicasLeaveANodeThatJoinsButForTheLastThatIsReady(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.ControllerManager("deployment,replicaset")
	s.Scheduler()
	playKubelets(s)
	shop := s.NodeName("shop")
	s.Node(shop)
	release := s.InstallChart()
	cloud := s.CloudAs(release.Kubeconfig, release.Args...)
	awaitReplicas := func(want string) {
		t.Helper()
		s.Eventually("the running replicas to be on "+want, func() error {
			got := s.Get(s.Cluster, podsOf(s, "cloud")).Get(`items.#(status.phase=="Running")#.spec.nodeName`).Raw
			return site.Expect(got == want, "they are on %s", got)
		})
	}
	awaitReplicas(fmt.Sprintf("[%q,%[1]q]", shop))
	s.Edge(cloud, "shop")
	s.AwaitLog(cloud, "A replica stays on the Node of an edge")
	awaitReplicas(fmt.Sprintf("[%q]", shop))
	if moves := strings.Count(cloud.Output(), "Moving a replica"); moves != 1 {
		t.Errorf("%d replicas were moved, with nowhere to go", moves)
	}
	s.Node("centre")
	awaitReplicas(`["centre","centre"]`)
}

func TestChartsAccountKeepsPodsInTheRelayedNamespacesAlone(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.Node("shop")
	s.Patch(site.NodePath("shop"), `{"metadata":{"annotations":{"metarelay.io/autonomy":"30d"}}}`)
	const pod = `{"metadata":{"name":%q},"spec":{"nodeName":"shop","containers":[{"name":"main","image":"x"}],"tolerations":[%s]}}`
	s.Create(s.Path("pods"), pod, "till", "")
	s.Create(s.Path("pods"), pod, "blanket", `{"operator":"Exists","effect":"NoExecute","tolerationSeconds":5}`)
	s.Create("/api/v1/namespaces/default/pods", pod, "outside", "")
	awaitKept := func(want string) {
		t.Helper()
		s.Eventually("the pods to be kept", func() error {
			got := s.Get(s.Cluster, "/api/v1/pods").Get(`items.#(metadata.annotations)#.metadata.name`).Raw
			return site.Expect(got == want, "these are: %s", got)
		})
	}
	release := s.InstallChart("relay.namespaces={" + s.Namespace + "}")
	cloud := s.CloudAs(release.Kubeconfig, release.Args...)
	awaitKept(`["blanket","till"]`)
	s.Must(cloud.Stop())

	release = s.InstallChart("relay.resources={configmaps}")
	cloud = s.CloudAs(release.Kubeconfig, release.Args...)
	awaitKept(`["outside","blanket","till"]`)
	s.Patch(site.NodePath("shop"), `{"metadata":{"annotations":{"metarelay.io/autonomy":"yes"}}}`)
	s.Until("the Event", func() bool {
		return s.Get(s.Cluster, "/api/v1/events?fieldSelector=reason=InvalidAutonomy").Get("items.0").Exists()
	})
	s.Patch(site.NodePath("shop"), `{"metadata":{"annotations":null}}`)
	awaitKept(`[]`)
	if strings.Contains(cloud.Output(), "stays idle") {
		t.Errorf("a controller lacks a right:\n%s", cloud.Output())
	}
}

// playKubelets starts and stops the relay's pods on the nodes that are ready, until the test ends. An image tagged bad never starts.
func playKubelets(s *site.Site) {
	pods := "/api/v1/namespaces/" + s.SystemNamespace() + "/pods"
	// A call that fails is made again in the next round.
	round := func(ctx context.Context) {
		nodes := s.Cluster.Get(ctx, "/api/v1/nodes")
		for _, pod := range s.Cluster.Get(ctx, pods).Get("items").Array() {
			path := pods + "/" + pod.Get("metadata.name").Str
			switch {
			case nodes.Get(fmt.Sprintf(`items.#(metadata.name==%q).status.conditions.0.status`, pod.Get("spec.nodeName").Str)).Str != "True":
			case pod.Get("metadata.deletionTimestamp").Exists():
				s.Cluster.Do(ctx, http.MethodDelete, path+"?gracePeriodSeconds=0", "")
			case tagOf(pod) != "bad" && pod.Get(`status.conditions.#(type=="Ready").status`).Str != "True":
				// It is nearly available, which spares the test most of minReadySeconds.
				since := time.Now().Add(-8 * time.Second).UTC().Format(time.RFC3339)
				s.Cluster.Do(ctx, http.MethodPatch, path+"/status", `{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True","lastTransitionTime":"`+since+`"}]}}`)
			}
		}
	}
	var playing sync.WaitGroup
	s.T.Cleanup(playing.Wait)
	playing.Go(func() {
		for ctx := s.T.Context(); ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
			round(ctx)
		}
	})
}

func tagOf(pod gjson.Result) string {
	return strings.TrimPrefix(pod.Get("spec.containers.0.image").Str, "metarelay:")
}

// awaitEdges waits until each node's edge has the image with a tag, and none is being deleted.
func awaitEdges(s *site.Site, want map[string]string) {
	s.T.Helper()
	s.Eventually(fmt.Sprint("the edges to be ", want), func() error {
		got := map[string]string{}
		for _, pod := range s.Get(s.Cluster, podsOf(s, "edge")).Get("items").Array() {
			got[pod.Get("spec.nodeName").Str] += tagOf(pod) + pod.Get("metadata.deletionTimestamp").Str
		}
		return site.Expect(maps.Equal(got, want), "they are %v", got)
	})
}

func TestOfflineNodesHoldUpNoUpgradeAndABadReleaseStopsAtOneNode(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	s.ControllerManager("daemonset,deployment,replicaset,disruption")
	s.Scheduler()
	playKubelets(s)
	s.Node("centre")
	for _, node := range []string{"a", "b", "c", "d", "e"} {
		s.Node(node, `"node-role.kubernetes.io/edge":""`)
	}
	release := s.InstallChart("image.tag=v1", "cloud.service.type=ClusterIP", "edge.enabled=true", "edge.cloud={relay.example.com}")
	s.CloudAs(release.Kubeconfig, release.Args...)
	upgrade := func(flags ...string) {
		t.Helper()
		s.Must(s.Helm(append([]string{"upgrade", "metarelay", "deploy/chart", "--reuse-values", "--timeout=1m"}, flags...)...))
	}
	awaitEdges(s, map[string]string{"a": "v1", "b": "v1", "c": "v1", "d": "v1", "e": "v1"})
	upgrade("--wait")

	// This is what the cluster does to a silent node.
	for _, node := range []string{"a", "c"} {
		s.SetReady(site.NodePath(node), "Unknown")
		s.Patch(site.NodePath(node), `{"spec":{"taints":[{"key":%q,"effect":"NoSchedule"},{"key":%[1]q,"effect":"NoExecute"}]}}`, "node.kubernetes.io/unreachable")
		pod := s.Get(s.Cluster, podsOf(s, "edge")+"&fieldSelector=spec.nodeName="+node).Get("items.0.metadata.name").Str
		s.SetReady("/api/v1/namespaces/"+s.SystemNamespace()+"/pods/"+pod, "False")
	}
	upgrade("--set=image.tag=v2", "--wait=legacy")
	awaitEdges(s, map[string]string{"a": "v1", "b": "v2", "c": "v1", "d": "v2", "e": "v2"})

	changes := s.Watch(s.Cluster, podsOf(s, "edge"))
	upgrade("--set=image.tag=bad")
	awaitEdges(s, map[string]string{"a": "v1", "b": "bad", "c": "v1", "d": "v2", "e": "v2"})
	s.SetReady(site.NodePath("a"), "True")
	s.Patch(site.NodePath("a"), `{"spec":{"taints":null}}`)
	s.Until("the edge that is back to be ready", func() bool {
		return s.Get(s.Cluster, podsOf(s, "edge")+"&fieldSelector=spec.nodeName=a").Get(`items.0.status.conditions.#(type=="Ready").status`).Str == "True"
	})

	// Helm 4's own way to wait counts every node whose taints the DaemonSet tolerates.
	upgrade("--set=image.tag=v3", `--set-json=edge.tolerations=[{"operator":"Exists","effect":"NoExecute"}]`, "--wait")
	awaitEdges(s, map[string]string{"a": "v3", "b": "v3", "c": "v1", "d": "v3", "e": "v3"})
	bad := map[string]bool{}
	for _, event := range changes.Changes() {
		if event.Get("spec.containers.0.image").Str == "metarelay:bad" {
			bad[event.Name] = true
		}
	}
	if len(bad) != 1 {
		t.Errorf("the bad release reached the pods %v", bad)
	}
}
