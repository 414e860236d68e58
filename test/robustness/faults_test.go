package robustness

import (
	"cmp"
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/promise"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

var (
	seed   = flag.Uint64("seed", 1, "seed of the workload and the faults")
	faults = flag.Int("faults", 24, "how many faults to inject")
)

const (
	faultsPerRound = 8
	replicas       = 3
)

// longRun is the number of faults from which a run has time for those that take half a minute.
const longRun = 12 * faultsPerRound

// run is the system under test, with its clients.
type run struct {
	*site.Site
	*clients.Recorder
	collection string
	random     *rand.Rand
	clouds     []*relay.Cloud
	nodes      []*node
	bystander  *node
	learned    learned
	lastCalm   promise.Calm
	// ends are the times by which each replica's processes had ended.
	ends map[*relay.Cloud][]time.Time
}

type node struct {
	*relay.Edge
	clients *clients.Node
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

// longSilence outlasts the link's heartbeats, and the time after which an answer must say that it is old.
var longSilence = fault{"link silent for long", false, func(r *run, n *node) {
	n.Link.Set(faultlink.Conditions{Silent: true})
	clients.Rest(r.T.Context(), 35*time.Second)
	r.Sample(r.T.Context(), n.clients)
	r.linger()
	n.Link.Mend()
}}

func (r *run) linger() {
	clients.Rest(r.T.Context(), time.Duration(50+r.random.IntN(700))*time.Millisecond)
}

func (r *run) restart(cloud *relay.Cloud, end func(*process.Process)) {
	end(cloud.Process)
	r.ended(cloud)
	r.linger()
	r.Start(cloud.Process)
}

func (r *run) killEdge(n *node) {
	r.Fault("edge dead", n.Name, promise.Kills, func() { r.Crash(n.Process) })
}

// calm lets all settle, and the workload run undisturbed for a time.
func (r *run) calm(length time.Duration) {
	var err error
	r.lastCalm, err = r.Calm(r.T.Context(), length)
	r.Must(err)
	r.learn()
}

func (r *run) newNode(cloud *relay.Cloud, name string, idleTime, resyncPeriod time.Duration) *node {
	config := edge.DefaultConfig()
	config.ViewIdleTime, config.ResyncPeriod = cmp.Or(idleTime, config.ViewIdleTime), cmp.Or(resyncPeriod, config.ResyncPeriod)
	e := r.Edge(cloud, name, "--view-idle-time="+config.ViewIdleTime.String(), "--resync-period="+config.ResyncPeriod.String())
	n := &node{e, &clients.Node{Name: e.Name, API: e.API, Admin: e.Admin, Settings: clients.SettingsOf(config), LinkBytes: e.Link.Bytes}}
	r.Add(n.clients)
	return n
}

func (r *run) startClients(ctx context.Context, running *sync.WaitGroup) {
	const readPause, writePause = 25 * time.Millisecond, 25 * time.Millisecond
	random := func(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(*seed, stream)) }
	r.StartClients(ctx, running, r.nodes[0].clients, clients.Cast{Wide: true, ReadPause: readPause}, random(1))
	r.StartClients(ctx, running, r.nodes[1].clients, clients.Cast{ReadPause: readPause, WritePause: writePause}, random(2))
	r.StartBystander(ctx, running, r.bystander.clients, random(3))
	running.Go(func() { r.Write(ctx, writePause, random(4)) })
}

// round injects faults one on the heels of the other, lets all settle, and leaves a calm.
func (r *run) round(batch []fault, injected map[string]int) {
	slices.SortStableFunc(batch, func(a, b fault) int { return map[bool]int{true: 1}[a.shared] - map[bool]int{true: 1}[b.shared] })
	own := len(slices.DeleteFunc(slices.Clone(batch), func(f fault) bool { return f.shared }))
	inject := func(faults []fault) {
		for _, f := range faults {
			n, aim := r.nodes[r.random.IntN(len(r.nodes))], ""
			if !f.shared {
				aim = n.Name
			}
			r.Fault(f.name, aim, promise.Disturbs, func() { f.inject(r, n) })
			injected[f.name]++
		}
	}
	r.Must(r.Shelter(r.T.Context(), r.bystander.clients, r.lastCalm, func() { inject(batch[:own/2]) }))
	later := batch[own/2:]
	r.random.Shuffle(len(later), func(i, j int) { later[i], later[j] = later[j], later[i] })
	inject(later)
	r.calm(500 * time.Millisecond)
}

// underLoad starts the system and its clients, lets disturb have its way, and checks what the clients saw.
func underLoad(t *testing.T, disturb func(*run)) {
	t.Parallel()
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	r := &run{Site: site.New(t, nil, binaries), random: rand.New(rand.NewPCG(*seed, 99)), ends: map[*relay.Cloud][]time.Time{}}
	r.collection = r.Path("configmaps")
	r.Recorder = clients.NewRecorder(r.Cluster, clients.Collection{Path: r.collection, Objects: 12})
	r.learned.version = r.Get(r.Cluster, r.collection).Version()
	for range replicas {
		r.clouds = append(r.clouds, r.Cloud(append([]string{"--drain-time=1s"}, site.QuickElection...)...))
	}
	r.bystander = r.newNode(r.clouds[0], "bystander", 0, 0)
	r.nodes = []*node{r.newNode(r.clouds[0], "one", 0, 2*time.Second), r.newNode(r.clouds[1], "two", 200*time.Millisecond, 0)}

	ctx, stop := context.WithCancel(t.Context())
	var running sync.WaitGroup
	defer running.Wait()
	defer stop()
	r.startClients(ctx, &running)
	r.calm(0)
	disturb(r)
	stop()
	running.Wait()
	if *faults >= longRun {
		r.Must(r.TemptToWaste(t.Context(), r.newNode(r.clouds[0], "metered", 0, 0).clients, r.random))
	}
	r.learn()
	r.check(t)
}

func (r *run) check(t *testing.T) {
	h := r.History()
	for _, violation := range promise.Check(h) {
		var story strings.Builder
		h.Explain(&story, violation)
		t.Errorf("with -seed=%d: %s", *seed, &story)
	}
	if err := OneLeader(r.terms()); err != nil {
		t.Errorf("with -seed=%d: %v", *seed, err)
	}
	done := h.Activity()
	if done.Reads < *faults || done.Writes == 0 || done.Events < *faults {
		t.Error("the clients did too little for the run to mean anything")
	}
	t.Logf("seed %d: %v", *seed, done)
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
			batch := slices.Clone(deck[:faultsPerRound])
			if (done+faultsPerRound)%longRun == 0 {
				batch = append(batch, longSilence)
			}
			r.round(batch, injected)
			deck = deck[faultsPerRound:]
		}
		t.Log("faults:", injected)
	})
}
