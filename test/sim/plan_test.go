package sim

import (
	"math/rand/v2"
	"time"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/promise"
)

const namespace = "sim"

// plan is what a seed decides before the run.
type plan struct {
	Resource         string
	Collection       clients.Collection
	Replicas         int
	InformerIdleTime time.Duration
	// WritePause is the mean time between writes straight to the apiserver.
	WritePause time.Duration
	Nodes      [2]nodePlan
	// Thrift ends the run with a large collection that tempts a node to waste its link.
	Thrift bool
}

type nodePlan struct {
	promise.Settings
	clients.Cast
	Delay time.Duration
	// WithToken has the clients use the HTTPS endpoint, and not the plain one.
	WithToken bool
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }

func oneIn(random *rand.Rand, n int) bool { return random.IntN(n) == 0 }

func newPlan(seed uint64, random *rand.Rand) plan {
	p := plan{
		Resource: "configmaps", Replicas: pick(random, 2, 2, 3), InformerIdleTime: pick(random, time.Second, time.Minute),
		WritePause: pick(random, time.Second, 2*time.Second, 3*time.Second),
		Collection: clients.Collection{Objects: pick(random, 4, 8, 12, 24), Padding: pick(random, 0, 0, 0, 600, 600, 5000)},
	}
	// These go by the seed's number, so that a short run has each.
	switch seed % 8 {
	case 1:
		p.Thrift = true
	case 2, 6:
		p.Resource, p.Collection.Kind = "events", "Event"
	case 3, 7:
		// Their patches go to the journal. The model takes them with a ConfigMap's content.
		p.Resource = "services"
	}
	if seed%16 == 4 {
		p.Collection.Objects, p.Collection.Padding = 16, 50_000
	}
	p.Collection.Path = "/api/v1/namespaces/" + namespace + "/" + p.Resource
	for i := range p.Nodes {
		p.Nodes[i] = newNodePlan(p.Collection, random)
	}
	p.Nodes[0].Wide = oneIn(random, 2)
	p.Nodes[0].WritePause *= pick[time.Duration](random, 0, 2)
	return p
}

// defaultNode has the default flags and a near cloud.
func defaultNode() nodePlan {
	return nodePlan{Delay: 5 * time.Millisecond, Settings: clients.SettingsOf(edge.DefaultConfig())}
}

func newNodePlan(c clients.Collection, random *rand.Rand) nodePlan {
	p := defaultNode()
	p.Cast = clients.Cast{ReadPause: time.Second, WritePause: 2 * time.Second}
	p.Delay = pick(random, time.Millisecond, 20*time.Millisecond, 100*time.Millisecond)
	p.WithToken = oneIn(random, 4)
	p.ViewIdleTime = pick(random, 200*time.Millisecond, 3*time.Second, 20*time.Second, p.ViewIdleTime)
	p.ResyncPeriod = pick(random, 20*time.Second, 2*time.Minute, p.ResyncPeriod, p.ResyncPeriod)
	p.ConsistentReads = oneIn(random, 6)
	if oneIn(random, 6) {
		// This is from half of the collection to twice all of it.
		const objectBytes = 300
		p.DiskBudget = int64(c.Objects*(objectBytes+c.Padding/2)) * pick[int64](random, 1, 2, 4) / 2
	}
	return p
}

func (p nodePlan) configure(c *edge.Config) {
	c.ViewIdleTime, c.ResyncPeriod, c.DiskBudget, c.ConsistentReads = p.ViewIdleTime, p.ResyncPeriod, p.DiskBudget, p.ConsistentReads
}
