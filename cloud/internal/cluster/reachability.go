package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

// Nodes send nothing for an apiserver that is down, so its return must be seen at once.
const probeEvery, probeDownEvery = 2 * time.Second, 250 * time.Millisecond

// reachability is whether the apiserver answers at all. A slow or sick one does.
type reachability struct {
	probing singleflight.Group
	down    atomic.Bool

	mu      sync.Mutex
	changed func()
}

// Down says whether the last probe found no apiserver.
func (c *Cluster) Down() bool { return c.reachability.down.Load() }

// Monitor probes the apiserver until ctx ends, and calls changed after each change of Down.
func (c *Cluster) Monitor(ctx context.Context, changed func()) error {
	c.reachability.mu.Lock()
	c.reachability.changed = changed
	c.reachability.mu.Unlock()
	var probedAt time.Time
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		if !c.Down() && time.Since(probedAt) < probeEvery {
			return
		}
		c.Probe(ctx)
		probedAt = time.Now()
		if !c.Down() {
			_ = c.Ready(ctx) // so that the grace of a failing check counts from when it began to fail
		}
	}, probeDownEvery)
	return nil
}

// Probe brings Down up to date. Whoever has failed to reach the apiserver calls it
// before telling a node, so that the node hears of an outage before it hears of its effects.
func (c *Cluster) Probe(ctx context.Context) {
	probed := c.reachability.probing.DoChan("", func() (any, error) {
		c.setReachable(c.reach(context.WithoutCancel(ctx)))
		return nil, nil
	})
	select {
	case <-probed:
	case <-ctx.Done():
	}
}

func (c *Cluster) reach(ctx context.Context) error {
	answer, err := c.prober.get(ctx, "/version")
	if errors.Is(err, context.DeadlineExceeded) {
		answer, err = c.prober.ping(ctx)
	}
	if err == nil && answer.fromBalancer() {
		return fmt.Errorf("the answer was %d", answer.code)
	}
	return err
}

func (c *Cluster) setReachable(problem error) {
	down := problem != nil
	if down {
		c.startup.reset()
	}
	if c.reachability.down.Swap(down) == down {
		return
	}
	if down {
		klog.InfoS("The apiserver is down; nodes apply their offline rules", "cluster", c.Config.Host, "cause", problem.Error())
	} else {
		klog.InfoS("The apiserver is back", "cluster", c.Config.Host)
	}
	c.reachability.mu.Lock()
	defer c.reachability.mu.Unlock()
	if c.reachability.changed != nil {
		c.reachability.changed()
	}
}
