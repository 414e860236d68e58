package sim

import (
	"math/rand/v2"
	"time"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/promise"
	"github.com/metarelay/metarelay/test/sim/internal/apiserver"
)

// lane injects faults one after the other: those of one node, or those of the cloud and the cluster. Lanes run side by side.
type lane struct {
	*world
	random *rand.Rand
	// node is nil in the shared lane.
	node   *node
	faults []fault
	deck   []fault
}

type fault struct {
	name   string
	effect promise.Effect
	inject func(*lane)
}

var nodeFaults = []fault{
	{"link cut", promise.CutsLink, func(l *lane) { l.withLink(faultlink.Conditions{Down: true}, l.linger) }},
	{"link silent", promise.Disturbs, (*lane).silenceLink},
	{"link slow", promise.Disturbs, func(l *lane) {
		l.withLink(faultlink.Conditions{BitsPerSecond: pick[int64](l.random, 16_000, 64_000, 256_000), Delay: 300 * time.Millisecond}, l.linger)
	}},
	{"link dropped mid-frame", promise.Disturbs, func(l *lane) {
		l.withLink(faultlink.Conditions{Delay: l.node.usual.Delay, DropAfter: 2500 + l.random.Int64N(6000)}, l.linger)
	}},
	{"node moved to another replica", promise.Disturbs, func(l *lane) {
		l.node.link.Retarget(pick(l.random, l.replicas...).config.Listen)
		l.node.link.Drop()
	}},
	{"edge killed", promise.Kills, func(l *lane) {
		l.node.kill()
		l.restartEdge()
	}},
	{"edge killed offline", promise.CutsLink, func(l *lane) {
		l.withLink(faultlink.Conditions{Down: true}, func() {
			l.pause(time.Second)
			l.Fault("edge killed", l.node.Name, promise.Kills, func() {
				l.node.kill()
				l.restartEdge()
			})
			l.linger()
		})
	}},
	{"edge crashed after a commit", promise.Kills, (*lane).crashAfterCommit},
	{"edge crashed after a commit, and started offline", promise.Disturbs, func(l *lane) {
		l.Fault("edge crashed after a commit", l.node.Name, promise.Kills, func() {
			l.node.killAfterCommits(1+l.random.IntN(4), 3*time.Second)
			l.node.link.Cut()
			l.restartEdge()
		})
		l.withLink(faultlink.Conditions{Down: true}, l.linger)
	}},
}

var sharedFaults = []fault{
	{"replica killed", promise.Disturbs, func(l *lane) { l.restartReplica(func(r *replica) { r.life.kill() }) }},
	{"replica drained", promise.Disturbs, func(l *lane) { l.restartReplica(func(r *replica) { r.drain(l.ctx) }) }},
	{"apiserver restarted", promise.Disturbs, (*lane).restartAPIServer},
	{"etcd compacted", promise.Disturbs, func(l *lane) { l.cluster.Compact() }},
	{"path to the apiserver silent", promise.Disturbs, (*lane).silencePath},
	{"watches of the apiserver frozen", promise.Disturbs, (*lane).freezeWatches},
}

// next injects a fault and returns its name. Faults are dealt from a shuffled deck, so that a short run has each of them.
func (l *lane) next() string {
	if len(l.deck) == 0 {
		for _, i := range l.random.Perm(len(l.faults)) {
			l.deck = append(l.deck, l.faults[i])
		}
	}
	f, node := l.deck[0], ""
	l.deck = l.deck[1:]
	if l.node != nil {
		node = l.node.Name
	}
	l.Fault(f.name, node, f.effect, func() { f.inject(l) })
	return f.name
}

func (l *lane) pause(upTo time.Duration) {
	time.Sleep(time.Millisecond + time.Duration(l.random.Int64N(int64(upTo))))
}

// linger is how long a fault lasts. A few outlast a write's wait, and fewer the timeouts of the link and of Honest.
func (l *lane) linger() {
	switch {
	case oneIn(l.random, 100):
		l.lingerLong()
	case oneIn(l.random, 10):
		l.pause(10 * time.Second)
	default:
		l.pause(2 * time.Second)
	}
}

// lingerLong looks at the metrics once answers are old enough to need a warning.
func (l *lane) lingerLong() {
	time.Sleep(35 * time.Second)
	for range 3 {
		l.pause(6 * time.Second)
		if l.node != nil {
			l.Sample(l.ctx, l.node.Node)
		} else {
			// The other nodes lose their links too often to fall far behind without knowing.
			l.Probe(l.ctx, l.bystander.Node)
		}
	}
}

func (l *lane) withLink(c faultlink.Conditions, do func()) {
	l.node.link.Set(c)
	do()
	l.node.link.Set(l.node.usual)
}

func (l *lane) silenceLink() {
	l.withLink(faultlink.Conditions{Silent: true}, l.linger)
	// Otherwise the node finds out by its heartbeats, or by the next fault.
	if !oneIn(l.random, 4) {
		l.node.link.Abandon()
	}
}

func (l *lane) crashAfterCommit() {
	// The commits of a catch-up are the most delicate.
	if oneIn(l.random, 2) {
		l.node.link.Drop()
	}
	l.node.killAfterCommits(1+l.random.IntN(4), 3*time.Second)
	l.restartEdge()
}

func (l *lane) restartEdge() {
	l.pause(200 * time.Millisecond)
	l.node.start()
}

func (l *lane) restartReplica(end func(*replica)) {
	r := pick(l.random, l.replicas...)
	end(r)
	l.linger()
	r.start(l.ctx)
}

// restartAPIServer loses its watch cache, and with it the events so far.
func (l *lane) restartAPIServer() {
	for _, d := range l.cluster.doors {
		d.close()
	}
	l.linger()
	l.cluster.Compact()
	for _, d := range l.cluster.doors {
		d.open()
	}
}

// stall shuts a gate for one replica, or now and then for all of them and for long. Then it calls ending for each.
func (l *lane) stall(gate func(*door) *apiserver.Gate, ending func(*door)) {
	stalled, wait := []*replica{pick(l.random, l.replicas...)}, l.linger
	if oneIn(l.random, 16) {
		stalled, wait = l.replicas, l.lingerLong
	}
	for _, r := range stalled {
		open := gate(r.door).Shut()
		defer open()
		defer ending(r.door)
	}
	wait()
}

func (l *lane) freezeWatches() {
	l.stall(func(d *door) *apiserver.Gate { return &d.Watches }, func(*door) {})
}

func (l *lane) silencePath() {
	l.stall(func(d *door) *apiserver.Gate { return &d.Requests }, func(d *door) {
		// The connections either go on where they were, or turn out to be dead.
		if oneIn(l.random, 2) {
			d.close()
			d.open()
		}
	})
}
