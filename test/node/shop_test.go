//go:build linux && node

package node

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/realnode/probe"
	"github.com/metarelay/metarelay/test/internal/site"
)

// The apps that every shop has.
const (
	// web is a Deployment behind the Service of that name.
	web = "web"
	// till is a bare pod with each kind of volume. It calls web by name five times a second.
	till = "till"
	// veteran has called the API since before the kubelet was behind the edge, and clerk only since.
	veteran, clerk = "veteran", "clerk"
)

// shop is one node of a cluster, as one test sees it.
type shop struct {
	*realnode.Cluster
	node *realnode.Node
	Name string
}

func shopOf(t testing.TB, c *realnode.Cluster, n *realnode.Node) shop {
	return shop{c.For(t), n, n.Name}
}

func (s shop) shell(script string) string {
	s.T.Helper()
	return s.Shell(s.node, script)
}

// cut cuts the link until mend, or the end of the test.
func (s shop) cut() {
	s.T.Helper()
	s.Must(s.node.Cut(s.T.Context()))
	s.T.Cleanup(func() { s.Must(s.node.Mend(afterTest(s.T))) })
}

func (s shop) mend() {
	s.T.Helper()
	s.Must(s.node.Mend(s.T.Context()))
}

// fence keeps the node from the apiserver's own address until the end of the test, so that what arrives has passed the edge.
func (s shop) fence() {
	s.T.Helper()
	s.Must(s.node.Fence(s.T.Context()))
	s.T.Cleanup(func() { s.Must(s.node.Unfence(afterTest(s.T))) })
}

// cyclePower returns when the power came back.
func (s shop) cyclePower() time.Time {
	s.T.Helper()
	s.Must(s.node.CutPower())
	booted := time.Now()
	s.Must(s.node.Boot(s.T.Context()))
	return booted
}

// pods returns the cluster's pods on the node, in every namespace, that a label selector picks.
func (s shop) pods(selector string) []corev1.Pod {
	s.T.Helper()
	var list corev1.PodList
	s.Must(json.Unmarshal(s.Get(s.Cluster.Cluster, "/api/v1/pods?fieldSelector=spec.nodeName="+s.Name+"&labelSelector="+selector).Body, &list))
	return list.Items
}

// awaitPods waits until the cluster has so many pods of an app here, all ready and none on its way out.
func (s shop) awaitPods(app string, count int) (pods []corev1.Pod) {
	s.T.Helper()
	s.Await(fmt.Sprintf("%d of %s", count, s.nameOf(app)), func() error {
		pods = s.pods("app=" + app)
		return errors.Join(site.Expect(len(pods) == count, "there are %d", len(pods)), expectReady(pods))
	})
	return pods
}

func expectReady(pods []corev1.Pod) (err error) {
	for _, pod := range pods {
		err = errors.Join(err, site.Expect(isReady(pod), "%s is not ready: %v", pod.Name, pod.Status.Conditions), site.Expect(pod.DeletionTimestamp == nil, "%s is being deleted", pod.Name))
	}
	return err
}

// records returns those of one kind that a pod has made since some time, in the order of their times.
func (s shop) records(pod string, kind probe.Kind, since time.Time) []probe.Record {
	s.T.Helper()
	records, err := probe.Read(s.node.Path(filepath.Join(probe.Dir, pod+".jsonl")))
	if !errors.Is(err, fs.ErrNotExist) {
		s.Must(err)
	}
	records = slices.DeleteFunc(records, func(r probe.Record) bool { return r.Kind != kind || r.Time.Before(since) })
	slices.SortFunc(records, func(a, b probe.Record) int { return a.Time.Compare(b.Time) })
	return records
}

var ever time.Time

func (s shop) lastStart(pod string) probe.Record {
	s.T.Helper()
	starts := s.records(pod, probe.Started, ever)
	if len(starts) == 0 {
		s.T.Fatalf("%s has never started", pod)
	}
	return starts[len(starts)-1]
}

// awaitSuccess returns when a call since some time first succeeded. That is its end: one that began too early may get through by a later SYN.
func (s shop) awaitSuccess(pod string, since time.Time) (first time.Time) {
	s.T.Helper()
	s.Await("a call of "+pod+" to succeed", func() error {
		failure := "it has made none"
		for _, call := range s.records(pod, probe.Called, since) {
			if call.Failure != "" {
				failure = call.Failure
			} else if first.IsZero() || call.Ended.Before(first) {
				first = call.Ended
			}
		}
		return site.Expect(!first.IsZero(), "%s", failure)
	})
	return first
}

// expectNoFailure checks a pod's calls from some time until now, and returns them.
func (s shop) expectNoFailure(pod string, since time.Time) []probe.Record {
	s.T.Helper()
	// A call that hangs is recorded only when its time is up.
	outcomesKnown := time.Now().Add(probe.CallTimeout)
	s.Await(pod+" to go on calling", func() error {
		return site.Expect(len(s.records(pod, probe.Called, outcomesKnown)) > 0, "it has stopped")
	})
	calls := s.records(pod, probe.Called, since)
	failed := slices.DeleteFunc(slices.Clone(calls), func(r probe.Record) bool { return r.Failure == "" })
	if len(failed) > 0 {
		first, last := failed[0], failed[len(failed)-1]
		s.T.Errorf("%d of %d calls of %s failed since %s\nthe first at %s: %s\nthe last at %s: %s",
			len(failed), len(calls), pod, clock(since), clock(first.Time), first.Failure, clock(last.Time), last.Failure)
	}
	return calls
}

// expectNoStart checks that no container of some pods has started since some time.
func (s shop) expectNoStart(since time.Time, pods ...string) {
	s.T.Helper()
	for _, pod := range pods {
		if starts := s.records(pod, probe.Started, since); len(starts) > 0 {
			s.T.Errorf("%s started again at %s", pod, clock(starts[0].Time))
		}
	}
}

// clock is a time as the logs have it.
func clock(t time.Time) string { return t.Format("15:04:05.000") }

// ask makes a request of a pod's own server.
func (s shop) ask(pod, method, uri, body string) api.Answer {
	s.T.Helper()
	client := s.node.Client(api.New("http://"+net.JoinHostPort(s.lastStart(pod).IP, probe.Port), ""))
	defer client.HTTP.CloseIdleConnections()
	return client.Do(s.T.Context(), method, uri, body)
}

// callAPI has a pod call the API, with the token and the CA that it read at its start.
func (s shop) callAPI(pod string, request probe.Request) (response probe.Response) {
	s.T.Helper()
	body, err := json.Marshal(request)
	s.Must(err)
	answer := s.ask(pod, http.MethodPost, "/api", string(body))
	s.Must(errors.Join(answer.Err(), json.Unmarshal(answer.Body, &response)))
	return response
}

func (s shop) expectCode(pod string, request probe.Request, want int) probe.Response {
	s.T.Helper()
	response := s.callAPI(pod, request)
	if response.Code != want {
		s.T.Fatalf("%s got %d for %+v, want %d: %.600s", pod, response.Code, request, want, response.Body)
	}
	return response
}

// tell sets one of the files that steer a pod, until the returned function is called or the test ends.
func (s shop) tell(pod, suffix string) (undo func()) {
	s.T.Helper()
	file := filepath.Join(probe.Dir, pod+suffix)
	s.Must(s.node.WriteFile(file, nil, 0o600))
	undo = func() { s.Must(os.RemoveAll(s.node.Path(file))) }
	s.T.Cleanup(undo)
	return undo
}

// settingsPath is what the pods read from the API.
func (s shop) settingsPath() string { return s.Path("configmaps/" + s.Name) }

// proxyRules returns kube-proxy's rules, once they have a Service of the tests' and so are complete.
func (s shop) proxyRules() (rules string) {
	s.T.Helper()
	s.Await("kube-proxy's rules", func() error {
		rules = s.shell("nft list table ip kube-proxy || true")
		return site.Expect(strings.Contains(rules, s.Namespace+"/"+web), "they lack the Service %s", web)
	})
	return rules
}

// awaitEvictionTime waits until the cluster has had the node as unreachable for longer than pods tolerate by default.
func (s shop) awaitEvictionTime() {
	s.T.Helper()
	const margin = 5 * time.Second
	s.Await("the time of eviction", func() error {
		added := s.Get(s.Cluster.Cluster, "/api/v1/nodes/"+s.Name).
			Get(`spec.taints.#(key=="node.kubernetes.io/unreachable")#|#(effect=="NoExecute").timeAdded`)
		return site.Expect(added.Exists() && time.Since(added.Time()) > realnode.Toleration+margin, "the node has been tainted since %q", added.Str)
	})
}

// awaitRejoin waits until the cluster knows all that the node does, and has told the node so.
func (s shop) awaitRejoin() {
	s.T.Helper()
	s.AwaitLink(s.node, true)
	s.AwaitReady(s.node)
	s.AwaitRollout(s.Namespace, "deployment/"+s.nameOf(web))
	s.Await("every pod to be ready", func() error { return expectReady(s.pods("")) })
	want := s.addressesOf(s.awaitPods(web, 2)...)
	s.Await("the cluster's endpoints", func() error {
		return expectSame(s.readySlices(s.Cluster.Cluster, web), want)
	})
}

// addressesOf returns what pods say themselves, in order.
func (s shop) addressesOf(pods ...corev1.Pod) (addresses []string) {
	for _, pod := range pods {
		addresses = append(addresses, s.lastStart(pod.Name).IP)
	}
	slices.Sort(addresses)
	return addresses
}

func expectSame(got, want []string) error {
	return site.Expect(slices.Equal(got, want), "got %q, want %q", got, want)
}
