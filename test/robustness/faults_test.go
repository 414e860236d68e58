package robustness

import (
	"cmp"
	"context"
	"flag"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/controlplane"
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
	subjects []*subject
	random   *rand.Rand
	clouds   []*relay.Cloud
	nodes    []*node
	// ends are the times by which each replica's processes had ended.
	ends map[*relay.Cloud][]time.Time
}

// subject is a collection that the clients work on. It has its own history, since only the versions of one resource compare.
type subject struct {
	*clients.Recorder
	path string
	// bystander serves this collection alone, so that all on its link can be accounted for.
	bystander *node
	learned   learned
	lastCalm  promise.Calm
}

// setting is the cluster of a run, and what its clients work on besides ConfigMaps.
type setting struct {
	shape  controlplane.Shape
	events bool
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
	for _, s := range r.subjects {
		s.Sample(r.T.Context(), n.clients)
	}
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
	r.fault("edge dead", n.Name, promise.Kills, func() { r.Crash(n.Process) })
}

// around runs do inside one call of wrap for each subject.
func (r *run) around(wrap func(s *subject, do func()), do func()) {
	for _, s := range r.subjects {
		inner := do
		do = func() { wrap(s, inner) }
	}
	do()
}

// fault records the time that inject takes in every history.
func (r *run) fault(name, node string, effect promise.Effect, inject func()) {
	r.around(func(s *subject, do func()) { s.Fault(name, node, effect, do) }, inject)
}

// calm lets all settle, and the workload run undisturbed for a time.
func (r *run) calm(length time.Duration) {
	var calms errgroup.Group
	for _, s := range r.subjects {
		calms.Go(func() (err error) {
			s.lastCalm, err = s.Calm(r.T.Context(), length)
			return err
		})
	}
	r.Must(calms.Wait())
	r.learn()
}

func (r *run) newNode(cloud *relay.Cloud, name string, idleTime, resyncPeriod time.Duration, subjects ...*subject) *node {
	config := edge.DefaultConfig()
	config.ViewIdleTime, config.ResyncPeriod = cmp.Or(idleTime, config.ViewIdleTime), cmp.Or(resyncPeriod, config.ResyncPeriod)
	e := r.Edge(cloud, name, "--view-idle-time="+config.ViewIdleTime.String(), "--resync-period="+config.ResyncPeriod.String())
	n := &node{e, &clients.Node{Name: e.Name, API: e.API, Admin: e.Admin, Settings: clients.SettingsOf(config), LinkBytes: e.Link.Bytes}}
	for _, s := range subjects {
		s.Add(n.clients)
	}
	return n
}

func (r *run) addSubject(collection clients.Collection) {
	collection.Objects = 12
	s := &subject{Recorder: clients.NewRecorder(r.Cluster, collection), path: collection.Path}
	s.learned.version = r.Get(r.Cluster, s.path).Version()
	s.bystander = r.newNode(r.clouds[0], "bystander-"+path.Base(s.path), 0, 0, s)
	r.subjects = append(r.subjects, s)
}

func (r *run) startClients(ctx context.Context, running *sync.WaitGroup) {
	// The subjects share one load.
	pause := time.Duration(len(r.subjects)) * 25 * time.Millisecond
	for i, s := range r.subjects {
		random := func(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(*seed, 10*uint64(i)+stream)) }
		s.StartClients(ctx, running, r.nodes[0].clients, clients.Cast{Wide: true, ReadPause: pause}, random(1))
		s.StartClients(ctx, running, r.nodes[1].clients, clients.Cast{ReadPause: pause, WritePause: pause}, random(2))
		s.StartBystander(ctx, running, s.bystander.clients, random(3))
		running.Go(func() { s.Write(ctx, pause, random(4)) })
	}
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
			r.fault(f.name, aim, promise.Disturbs, func() { f.inject(r, n) })
			injected[f.name]++
		}
	}
	shelter := func(s *subject, do func()) { r.Must(s.Shelter(r.T.Context(), s.bystander.clients, s.lastCalm, do)) }
	r.around(shelter, func() { inject(batch[:own/2]) })
	later := batch[own/2:]
	r.random.Shuffle(len(later), func(i, j int) { later[i], later[j] = later[j], later[i] })
	inject(later)
	r.calm(500 * time.Millisecond)
}

// underLoad starts the system and its clients, lets disturb have its way, and checks what the clients saw.
func underLoad(t *testing.T, in setting, disturb func(*run)) {
	t.Parallel()
	binaries, err := relay.Build(t.Context(), t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	plane, err := controlplane.StartWith(t.Context(), t.TempDir(), t.Logf, controlplane.Options{Shape: in.shape})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(plane.Stop)
	r := &run{Site: site.New(t, plane, binaries), random: rand.New(rand.NewPCG(*seed, 99)), ends: map[*relay.Cloud][]time.Time{}}
	for range replicas {
		r.clouds = append(r.clouds, r.Cloud(append([]string{"--drain-time=1s"}, site.QuickElection...)...))
	}
	r.addSubject(clients.Collection{Path: r.Path("configmaps")})
	if in.events {
		// Only this namespace takes Events that are about no object. A new apiserver may have left one there.
		const events = "/api/v1/namespaces/default/events"
		r.Delete(events)
		r.addSubject(clients.Collection{Path: events, Kind: "Event"})
	}
	r.nodes = []*node{r.newNode(r.clouds[0], "one", 0, 2*time.Second, r.subjects...), r.newNode(r.clouds[1], "two", 200*time.Millisecond, 0, r.subjects...)}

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
		for _, s := range r.subjects {
			r.Must(s.TemptToWaste(t.Context(), r.newNode(r.clouds[0], "metered-"+path.Base(s.path), 0, 0, s).clients, r.random))
		}
	}
	r.learn()
	for _, s := range r.subjects {
		s.check(t)
	}
	if err := OneLeader(r.terms()); err != nil {
		t.Errorf("with -seed=%d: %v", *seed, err)
	}
}

func (s *subject) check(t *testing.T) {
	h, resource := s.History(), path.Base(s.path)
	for _, violation := range promise.Check(h) {
		var story strings.Builder
		h.Explain(&story, violation)
		t.Errorf("with -seed=%d, of %s: %s", *seed, resource, &story)
	}
	done := h.Activity()
	if done.Reads < *faults || done.Writes == 0 || done.Events < *faults {
		t.Errorf("the clients did too little with %s for the run to mean anything", resource)
	}
	t.Logf("seed %d, %s: %v", *seed, resource, done)
}

// injectFaults deals from a shuffled deck, so that a short run has each kind of fault.
func (r *run) injectFaults(kinds []fault) {
	injected, deck := map[string]int{}, []fault(nil)
	for done := 0; done < *faults; done += faultsPerRound {
		for len(deck) < faultsPerRound {
			for _, i := range r.random.Perm(len(kinds)) {
				deck = append(deck, kinds[i])
			}
		}
		batch := slices.Clone(deck[:faultsPerRound])
		if (done+faultsPerRound)%longRun == 0 {
			batch = append(batch, longSilence)
		}
		r.round(batch, injected)
		deck = deck[faultsPerRound:]
	}
	r.T.Log("faults:", injected)
}

func TestPromisesHoldUnderFaults(t *testing.T) {
	underLoad(t, setting{}, func(r *run) { r.injectFaults(allFaults) })
}
