package robustness

import (
	"context"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/workload"
)

var (
	seed   = flag.Uint64("seed", 1, "seed of the workload and the faults")
	faults = flag.Int("faults", 24, "how many faults to inject")
)

const (
	faultsPerRound = 8
	replicas       = 3
)

var selectors = []string{"", "tier=web", "tier in (web,db),!canary"}

// run is the system under test, with its clients.
type run struct {
	*site.Site
	*recorder
	random    *rand.Rand
	clouds    []*relay.Cloud
	nodes     []*node
	bystander *relay.Edge
	// writing is held for each write, and by whoever needs the writers still.
	writing sync.RWMutex
	learned uint64
	// ends are the times by which each replica's processes had ended.
	ends map[*relay.Cloud][]time.Time
}

type fault struct {
	name string
	// shared marks a fault of the cloud or the cluster, which every node feels.
	shared bool
	inject func(*run, *node)
}

func linkFault(name string, conditions func(*rand.Rand) faultlink.Conditions) fault {
	return fault{name, false, func(r *run, n *node) {
		c := conditions(r.random)
		n.Link.Set(c)
		r.linger()
		// Half a minute of heartbeats would make up most of the run. An end-to-end test waits for them.
		if c.Silent {
			n.Link.Abandon()
		}
		n.Link.Mend()
	}}
}

var allFaults = []fault{
	linkFault("link cut", func(*rand.Rand) faultlink.Conditions { return faultlink.Conditions{Down: true} }),
	linkFault("link silent", func(*rand.Rand) faultlink.Conditions { return faultlink.Conditions{Silent: true} }),
	linkFault("link slow", func(*rand.Rand) faultlink.Conditions {
		return faultlink.Conditions{BitsPerSecond: 64_000, Delay: 200 * time.Millisecond}
	}),
	linkFault("link dropped mid-frame", func(random *rand.Rand) faultlink.Conditions {
		return faultlink.Conditions{DropAfter: 2500 + random.Int64N(3000)}
	}),
	{"edge killed", false, (*run).killEdge},
	{"edge killed offline", false, func(r *run, n *node) {
		n.Link.Cut()
		r.killEdge(n)
		r.linger()
		n.Link.Mend()
	}},
	{"node moved to another replica", false, func(r *run, n *node) {
		n.Link.Retarget(r.clouds[r.random.IntN(replicas)].Address)
		n.Link.Drop()
		r.linger()
	}},
	{"cloud killed", true, func(r *run, _ *node) {
		r.restart(r.clouds[r.random.IntN(replicas)], (*process.Process).Kill)
	}},
	{"cloud drained", true, func(r *run, _ *node) {
		r.restart(r.clouds[r.random.IntN(replicas)], func(p *process.Process) { r.Must(p.Stop()) })
	}},
	{"etcd compacted", true, func(r *run, _ *node) { r.forgetting(func() { r.Must(r.Plane.Compact(r.T.Context())) }) }},
	{"apiserver restarted", true, func(r *run, _ *node) { r.forgetting(func() { r.Crash(r.Plane.APIServer) }) }},
}

func (r *run) linger() { rest(r.T.Context(), time.Duration(50+r.random.IntN(700))*time.Millisecond) }

func (r *run) restart(cloud *relay.Cloud, end func(*process.Process)) {
	end(cloud.Process)
	r.ended(cloud)
	r.linger()
	r.Start(cloud.Process)
}

func (r *run) killEdge(n *node) {
	n.deaths.Add(1)
	r.Crash(n.Process)
	n.deaths.Add(1)
}

// withTruth holds the writers and reads the truth so far, since what follows may destroy the apiserver's history.
func (r *run) withTruth(do func()) {
	r.writing.Lock()
	defer r.writing.Unlock()
	marker := r.SetValue("marker", fmt.Sprint(r.tick())).Version()
	ctx, cancel := context.WithTimeout(r.T.Context(), site.Patience)
	defer cancel()
	var err error
	r.learned, err = r.learn(ctx, r.Cluster, r.learned, marker)
	r.Must(err)
	do()
}

// forgetting does what destroys that history. The replicas' Leases move the cluster's version on meanwhile.
func (r *run) forgetting(do func()) {
	r.withTruth(func() {
		do()
		r.learned = r.Get(r.Cluster, r.collection).Version()
	})
}

// settle waits until every watcher has the cluster's state. One that does not get there is left for the checker.
func (r *run) settle() {
	r.withTruth(func() {
		for _, n := range r.nodes {
			r.AwaitOnline(n.Edge)
		}
		var o *oracle
		r.locked(func() { o = newOracle(&r.history) })
		caughtUp := func() (all bool) {
			r.locked(func() {
				all = len(r.open) >= len(r.nodes)*len(selectors)
				for w, state := range r.open {
					all = all && maps.Equal(state, o.state(w.Query, r.learned))
				}
			})
			for _, n := range r.nodes {
				all = all && r.Metric(n.Admin, "metarelay_edge_views", "stale") == 0
			}
			return all
		}
		for deadline := time.Now().Add(site.Patience); !caughtUp() && time.Now().Before(deadline); {
			rest(r.T.Context(), 20*time.Millisecond)
		}
		r.locked(func() {
			for w := range r.open {
				// A copy is checked, as the watch goes on and may later be cut short.
				seen := *w
				seen.Events, seen.Ticks, seen.Settled = slices.Clip(w.Events), slices.Clip(w.Ticks), r.learned
				r.history.Watches = append(r.history.Watches, seen)
			}
		})
	})
}

func (r *run) write(ctx context.Context, w *workload.Workload, through *node) {
	for rest(ctx, 25*time.Millisecond) {
		r.writing.RLock()
		change := w.Step(ctx)
		r.writing.RUnlock()
		if through != nil && change.OK() && change.Method != http.MethodDelete {
			r.locked(func() { r.history.Writes = append(r.history.Writes, Write{through.Name, r.tick(), change.Version()}) })
		}
	}
}

func (r *run) startClients(ctx context.Context, clients *sync.WaitGroup) {
	for i, n := range r.nodes {
		for _, labels := range selectors {
			// The second node's watchers leave the whole collection alone, so they have views of their own.
			q := Query{n.Name, labels}
			if i == 1 && labels == "" {
				q.Labels = "canary"
			}
			clients.Go(func() { r.watch(ctx, n, q) })
			clients.Go(func() { r.read(ctx, n, q, 60*time.Millisecond) })
		}
	}
	// This view is dormant most of the time.
	clients.Go(func() { r.read(ctx, r.nodes[1], Query{r.nodes[1].Name, "tier=cache"}, 500*time.Millisecond) })
	for i, through := range []*node{nil, r.nodes[1]} {
		w := &workload.Workload{Client: r.Cluster, Collection: r.collection, Objects: 12, Random: rand.New(rand.NewPCG(*seed, uint64(i)))}
		if through != nil {
			w.Client = through.API
		}
		clients.Go(func() { r.write(ctx, w, through) })
	}
}

// round injects faults one on the heels of the other, lets all settle, and leaves a calm.
func (r *run) round(batch []fault, injected map[string]int) {
	slices.SortStableFunc(batch, func(a, b fault) int { return map[bool]int{true: 1}[a.shared] - map[bool]int{true: 1}[b.shared] })
	own := len(slices.DeleteFunc(slices.Clone(batch), func(f fault) bool { return f.shared }))
	inject := func(faults []fault) {
		for _, f := range faults {
			f.inject(r, r.nodes[r.random.IntN(len(r.nodes))])
			injected[f.name]++
		}
	}
	r.withBystander(func() { inject(batch[:own/2]) })
	later := batch[own/2:]
	r.random.Shuffle(len(later), func(i, j int) { later[i], later[j] = later[j], later[i] })
	inject(later)
	r.settle()
	calm := Span{Start: r.tick()}
	rest(r.T.Context(), 500*time.Millisecond)
	r.settle()
	calm.End = r.tick()
	r.locked(func() { r.history.Calms = append(r.history.Calms, calm) })
}

func (r *run) withBystander(do func()) {
	var list api.Answer
	r.Until("the bystander to be current", func() bool {
		list = r.bystander.API.Get(r.T.Context(), r.collection)
		return list.OK() && list.Header.Get("Warning") == ""
	})
	w := r.Watch(r.bystander.API, api.Query(r.collection, "allowWatchBookmarks=true&resourceVersion=%d", list.Version()))
	defer w.Stop()
	do()
	r.withTruth(func() {
		for deadline := time.Now().Add(site.Patience); time.Now().Before(deadline); rest(r.T.Context(), 10*time.Millisecond) {
			if events := w.Changes(); len(events) > 0 && events[len(events)-1].Version >= r.learned {
				break
			}
		}
		r.locked(func() {
			r.history.Bystanders = append(r.history.Bystanders, Watch{From: list.Version(), Events: w.All(), Settled: r.learned})
		})
	})
}

// underLoad starts the system and its clients, lets disturb have its way, and checks what the clients saw.
func underLoad(t *testing.T, disturb func(*run)) {
	t.Parallel()
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	r := &run{Site: site.New(t, nil, binaries), random: rand.New(rand.NewPCG(*seed, 99)), ends: map[*relay.Cloud][]time.Time{}}
	r.recorder = &recorder{collection: r.Path("configmaps"), open: map[*Watch]State{}}
	r.learned = r.Get(r.Cluster, r.collection).Version()
	r.ConfigMap("marker", `"tier":"web"`)
	for range replicas {
		r.clouds = append(r.clouds, r.Cloud(append([]string{"--drain-time=1s"}, site.QuickElection...)...))
	}
	r.bystander = r.Edge(r.clouds[0], "bystander")
	r.nodes = []*node{{Edge: r.Edge(r.clouds[0], "one", "--resync-period=2s")}, {Edge: r.Edge(r.clouds[1], "two", "--view-idle-time=200ms")}}

	ctx, stop := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer stop()
	r.startClients(ctx, &clients)
	r.settle()
	disturb(r)
	r.withTruth(stop)
	clients.Wait()

	h := &r.history
	for _, checker := range Checkers {
		if err := checker.Check(h); err != nil {
			t.Errorf("with -seed=%d, the promise %s is broken: %.3000v", *seed, checker.Promise, err)
		}
	}
	if err := OneLeader(r.terms()); err != nil {
		t.Errorf("with -seed=%d: %v", *seed, err)
	}
	if len(successes(h)) < 2*len(selectors) || len(h.Writes) == 0 || len(h.Truth) < *faults {
		t.Error("the clients did too little for the run to mean anything")
	}
	t.Logf("seed %d: %d events, %d lists, %d writes through a node", *seed, len(h.Truth), len(h.Reads), len(h.Writes))
}

func TestPromisesHoldUnderFaults(t *testing.T) {
	underLoad(t, func(r *run) {
		injected, deck := map[string]int{}, []fault(nil)
		for done := 0; done < *faults; done += faultsPerRound {
			// Faults are dealt from a shuffled deck, so that a short run has each of them.
			for len(deck) < faultsPerRound {
				for _, i := range r.random.Perm(len(allFaults)) {
					deck = append(deck, allFaults[i])
				}
			}
			r.round(slices.Clone(deck[:faultsPerRound]), injected)
			deck = deck[faultsPerRound:]
		}
		t.Log("faults:", injected)
	})
}
