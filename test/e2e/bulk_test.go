//go:build core

// These tests move so many bytes that the race detector would take minutes. `make test-core` finds them by their names.

package e2e

import (
	"bufio"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

func TestBulkObjectsAtEtcdsLimitGetThrough(t *testing.T) {
	s := newCluster(t)
	edge := s.Edge(s.Cloud(), "edge")
	// A built-in kind is stored as protobuf, so its JSON can be six times etcd's limit.
	const size = 1_570_000
	object := func(name, text string) string {
		return fmt.Sprintf(`{"metadata":{"name":%q},"template":{"spec":{"containers":[{"name":"c","image":"i","args":["%s"]}]}}}`, name, text)
	}
	templates := s.Path("podtemplates")
	both := watchBoth(s, edge.API, templates)
	s.Create(templates, "%s", object("noise", workload.Noise(newRandom(4), size)))
	if escaped := s.Create(templates, "%s", object("escaped", strings.Repeat("<>", size/2))); len(escaped.Body) < 6*size {
		t.Fatalf("the JSON is only %d bytes", len(escaped.Body))
	}
	if over := s.Cluster.Do(t.Context(), http.MethodPost, templates, object("over", strings.Repeat("x", size+4000))); over.OK() {
		t.Fatal("the objects are not at etcd's limit")
	}
	s.Do(s.Cluster, http.MethodPut, templates+"/noise", object("noise", strings.Repeat("&", size)))
	both.expectEqual(s, s.Delete(templates+"/escaped").Version())
	s.AwaitSame(s.Edge(s.Cloud(), "late").API, templates)
	s.Cut(edge)
	s.Crash(edge.Process)
	s.AwaitSame(edge.API, templates)
}

func TestBulkLargeSyncGetsThroughBadLinks(t *testing.T) {
	s := newCluster(t)
	cloud, random := s.Cloud(), newRandom(9)
	s.CreateMany(s.Path("pods"), 2000, func(i int) string { return workload.Pod(random, i) })
	s.ConfigMap("ticker")
	want := s.Get(s.Cluster, s.Path("pods")).Get("items").Raw
	awaitPods := func(c api.Client) {
		s.Eventually("the pods", func() error {
			got := c.Get(t.Context(), s.Path("pods"))
			if got.OK() && got.Get("items").Raw != want {
				t.Error("a part was passed off as the whole")
			}
			return got.Err()
		})
	}

	t.Log("a slow link, with events and heartbeats beside the snapshot")
	slow := s.Edge(cloud, "slow")
	w := s.Watch(slow.API, s.Path("configmaps"))
	slow.Link.Set(faultlink.Conditions{BitsPerSecond: 256_000, Delay: 300 * time.Millisecond})
	connections, start := slow.Link.Connections(), slow.Link.Bytes()
	listed := make(chan api.Answer, 1)
	go func() { listed <- slow.API.Get(t.Context(), s.Path("pods")) }()
	s.Until("the snapshot to begin", func() bool { return slow.Link.Bytes() > start+10_000 })
	// Bytes are the clock here: an event must not wait for the rest of the snapshot.
	for n := 2; n < 4; n++ {
		s.SetValue("ticker", fmt.Sprint(n))
		sent := slow.Link.Bytes()
		s.Until("an event", func() bool { return len(w.Changes()) == n })
		if waited := slow.Link.Bytes() - sent; waited > 80_000 || len(listed) > 0 {
			t.Errorf("event %d waited behind %d bytes", n, waited)
		}
	}
	if got := <-listed; got.Get("items").Raw != want || slow.Link.Connections() != connections {
		t.Errorf("the list is %s, after %d new connections", got, slow.Link.Connections()-connections)
	}

	t.Log("a link that drops in the middle of a frame, again and again")
	flapping := s.Edge(cloud, "flapping")
	flapping.Link.Set(faultlink.Conditions{DropAfter: 70_000, BitsPerSecond: 512_000})
	awaitPods(flapping.API)
	if drops := flapping.Link.Connections() - 2; drops < 3 {
		t.Errorf("the link dropped only %d times", drops)
	}
}

func TestBulkStalledNodeAndWatcherHoldNobodyUp(t *testing.T) {
	s := newCluster(t)
	cloud := s.Cloud()
	healthy, stalled := s.Edge(cloud, "healthy"), s.Edge(cloud, "stalled")
	maps := s.Path("configmaps")
	s.ConfigMap("big")
	s.ConfigMap("small")
	behind := s.Watch(stalled.API, maps)
	reading := s.Watch(healthy.API, maps)
	// This client is on the same node as one that reads. It takes just enough not to be dropped, however busy the machine.
	asleep, err := api.New(healthy.API.URL, healthy.API.Token).Open(t.Context(), http.MethodGet, maps+"?watch=true", "")
	s.Must(err)
	defer asleep.Body.Close()
	var taken []api.Event
	lines := bufio.NewReader(asleep.Body)
	takeOne := func() bool {
		line, err := lines.ReadBytes('\n')
		if err == nil {
			taken = append(taken, api.ParseEvent(line))
		}
		return err == nil
	}
	takeOne()
	takeOne()

	const size = 1_000_000
	noise, want := workload.Noise(newRandom(5), 2*size), []string{"ADDED big", "ADDED small"}
	// A trickle keeps the link alive, however long a busy machine takes to fill its backlog.
	stalled.Link.Set(faultlink.Conditions{BitsPerSecond: 256_000})
	for i := range 90 {
		s.Do(s.Cluster, http.MethodPatch, maps+"/big", `{"data":{"value":"`+noise[i%2*size:][:size]+`"}}`)
		want = append(want, "MODIFIED big")
		if s.Metric(cloud.Admin, "metarelay_cloud_drops_total", `"backlog"`) > 0 {
			stalled.Link.Mend()
		}
		if i%15 == 14 {
			takeOne()
		}
	}
	last := s.SetValue("small", "last").Version()
	s.ExpectEvents(reading, append(want, "MODIFIED small")...)
	if s.Metric(cloud.Admin, "metarelay_cloud_drops_total", `"backlog"`) == 0 {
		t.Error("the cloud kept the stalled node's whole backlog")
	}
	s.Until("the stalled node's watch to converge", func() bool { events := behind.Changes(); return events[len(events)-1].Version == last })
	if len(behind.Changes()) >= len(want) {
		t.Error("the stalled node got every event, not the difference")
	}

	for open := true; open && taken[len(taken)-1].Version != last; {
		open = takeOne()
	}
	// It falls off the log, unless the writes were so slow that its bodies left the disk first. Then it has gone on at the apiserver.
	want = append(want, "MODIFIED small")
	if end := len(taken) - 1; taken[end].Type == "ERROR" && taken[end].Get("code").Int() == http.StatusGone {
		taken, want = taken[:end], want[:end]
	}
	if !slices.Equal(site.Summary(taken), want) {
		t.Errorf("the sleeping watcher got %v, want every event, or every event up to a 410", taken)
	}
}

func TestBulkBurstReachesManyNodesWithoutApiserverCalls(t *testing.T) {
	s := newCluster(t)
	const services, nodes = 2000, 40
	random, names := newRandom(7), make([]string, services)
	s.CreateMany(s.Path("services"), services, func(i int) string {
		object := workload.Service(random, i)
		names[i] = api.Answer{Body: []byte(object)}.Get("metadata.name").Str
		return object
	})
	cloud := s.Cloud()
	watch := s.Watch(s.Edge(cloud, "edge").API, s.Path("services"))
	var simulated []*simnode.View
	for i := range nodes - 1 {
		simulated = append(simulated, subscribe(s, s.SimulatedNode(cloud, fmt.Sprint("node-", i)), s.Cluster.Token, namespaced(s, "services")))
	}
	calls := func() float64 {
		return s.Metric(s.Cluster, "apiserver_request_total", `resource="services"`, `verb="LIST"`) +
			s.Metric(s.Cluster, "apiserver_request_total", `resource="services"`, `verb="GET"`) +
			s.Metric(s.Cluster, "apiserver_request_total", `resource="subjectaccessreviews"`)
	}
	before := calls()
	s.DoMany(services, http.MethodPatch, func(i int) (string, string) {
		return s.Path("services/" + names[i]), `{"metadata":{"labels":{"release":"two"}}}`
	})
	s.Until("the real node's events", func() bool { return len(watch.Changes()) == 2*services })
	for _, view := range simulated {
		s.Until("a simulated node's events", func() bool { return view.Changes() == services })
	}
	s.AwaitMetric(cloud.Admin, nodes, "metarelay_cloud_nodes")
	if made := calls() - before; made > 20 {
		t.Errorf("%v calls to the apiserver for %d deliveries", made, services*nodes)
	}
}
