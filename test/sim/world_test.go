package sim

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/promise"
	"github.com/metarelay/metarelay/test/sim/internal/memnet"
)

const (
	// A round is so many faults and then a calm. Its first few spare the cloud and the cluster.
	faultsPerRound, shelteredFaults = 40, 8
	calmTime                        = 5 * time.Second
)

// world is the system under test in one seed's run.
type world struct {
	// Fixed once the run has begun.
	*clients.Recorder
	ctx       context.Context
	plan      plan
	dir       string
	network   *memnet.Network
	cluster   *cluster
	token     string
	replicas  []*replica
	nodes     []*node
	bystander *node
	stillness chan struct{}

	// Owned by run.
	random *rand.Rand

	mu       sync.Mutex
	injected map[string]int
}

// run lives through one seed, and returns its history. It must be called in a bubble.
func (w *world) run(faults int) *promise.History {
	began := time.Now()
	w.start()
	ctx, stopClients := context.WithCancel(w.ctx)
	var running sync.WaitGroup
	w.startClients(ctx, &running)
	lanes := []*lane{{node: w.nodes[0], faults: nodeFaults}, {node: w.nodes[1], faults: nodeFaults}, {faults: sharedFaults}}
	for _, l := range lanes {
		l.world, l.random = w, w.fork()
	}
	calm := w.calm()
	for ; faults > 0; faults -= faultsPerRound {
		round := min(faults, faultsPerRound)
		sheltered := min(round, shelteredFaults)
		must(w.Shelter(w.ctx, w.bystander.Node, calm, func() { w.inject(lanes[:2], sheltered) }))
		w.inject(lanes, round-sheltered)
		calm = w.calm()
	}
	stopClients()
	running.Wait()
	if w.plan.Thrift {
		w.temptToWaste()
	}
	h := w.History()
	w.cluster.Truth(w.plan.Resource, func(e api.Event, at time.Time) {
		// The recorder's times are later by a nanosecond for each that it has given out in the same instant.
		h.Truth = append(h.Truth, promise.Change{Event: e, Span: promise.Span{Start: at.Sub(began), End: at.Sub(began) + time.Microsecond}})
	})
	return h
}

func newWorld(ctx context.Context, seed uint64, dir string) *world {
	w := &world{ctx: ctx, dir: dir, random: rand.New(rand.NewPCG(seed, 1)), network: &memnet.Network{}, stillness: make(chan struct{}, 1), injected: map[string]int{}}
	w.plan = newPlan(seed, w.random)
	return w
}

func (w *world) fork() *rand.Rand { return rand.New(rand.NewPCG(w.random.Uint64(), w.random.Uint64())) }

func (w *world) start() {
	w.cluster = newCluster(w.network)
	w.Recorder = clients.NewRecorder(w.cluster.admin, w.plan.Collection)
	for i := range w.plan.Replicas {
		w.replicas = append(w.replicas, newReplica(w.cluster, i, w.plan))
		w.replicas[i].start(w.ctx)
	}
	w.token = w.cluster.joinToken(w.ctx)
	w.nodes = []*node{w.newNode("one", w.plan.Nodes[0]), w.newNode("two", w.plan.Nodes[1])}
	w.bystander = w.newNode("bystander", defaultNode())
}

func (w *world) startClients(ctx context.Context, running *sync.WaitGroup) {
	for i, n := range w.nodes {
		w.StartClients(ctx, running, n.Node, w.plan.Nodes[i].Cast, w.fork())
	}
	w.StartBystander(ctx, running, w.bystander.Node, w.fork())
	forWrites, forExpiries := w.fork(), w.fork()
	running.Go(func() { w.Write(ctx, w.plan.WritePause, forWrites) })
	if w.plan.Resource == "events" {
		running.Go(func() { w.expireEvents(ctx, forExpiries) })
	}
}

func (w *world) expireEvents(ctx context.Context, random *rand.Rand) {
	for clients.Rest(ctx, 8*w.plan.WritePause) {
		var names []string
		for _, i := range random.Perm(w.plan.Collection.Objects)[:4] {
			names = append(names, fmt.Sprint("object-", i))
		}
		w.Expire(ctx, func() (uint64, []string) { return w.cluster.Expire(w.plan.Resource, namespace, names...) })
	}
}

// inject has the lanes share a number of faults, and returns when all are over.
func (w *world) inject(lanes []*lane, count int) {
	tickets := make(chan struct{}, count)
	for range count {
		tickets <- struct{}{}
	}
	close(tickets)
	var injecting sync.WaitGroup
	for _, l := range lanes {
		injecting.Go(func() {
			for range tickets {
				// Some faults find the relay recovered, and others hit it on its way there.
				l.pause(pick(l.random, 300*time.Millisecond, 3*time.Second, 8*time.Second))
				w.count(l.next())
			}
		})
	}
	injecting.Wait()
}

func (w *world) count(fault string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.injected[fault]++
}

func (w *world) calm() promise.Calm {
	calm, err := w.Calm(w.ctx, calmTime)
	must(err)
	return calm
}

// temptToWaste uses a new node. The others would only spend time on the large objects.
func (w *world) temptToWaste() {
	for _, n := range append(w.nodes, w.bystander) {
		n.life.kill()
	}
	must(w.TemptToWaste(w.ctx, w.newNode("metered", defaultNode()).Node, w.fork()))
}
