// Package dynamiccontroller keeps nodes' views current. Its HandlerCenter lazily
// makes one CommonResourceEventHandler per resource, on a dynamic shared
// informer, and each handler fans its events out to SelectorListeners.
//
// A handler has an entry for every object, and a body only for those that a listener wants.
package dynamiccontroller

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxHandlers bounds the resources relayed at once.
const maxHandlers = 2048

// HandlerCenter makes a handler when a resource gets its first user, and stops
// it when it has had none for the idle time.
type HandlerCenter struct {
	// Fixed.
	cluster  *cluster.Cluster
	limits   reach.Limits
	topology *sites.Topology
	deliver  func(exchange.Delivery)
	idleTime time.Duration
	metrics  metrics
	ctx      context.Context
	cancel   context.CancelFunc

	mu      sync.Mutex
	slots   map[collection.Target]*slot
	running sync.WaitGroup
}

// NewHandlerCenter returns a center whose handlers send through deliver.
func NewHandlerCenter(c *cluster.Cluster, limits reach.Limits, topology *sites.Topology, deliver func(exchange.Delivery), idleTime time.Duration, registry prometheus.Registerer) *HandlerCenter {
	center := &HandlerCenter{cluster: c, limits: limits, topology: topology, deliver: deliver, idleTime: idleTime, metrics: newMetrics(registry), slots: map[collection.Target]*slot{}}
	center.ctx, center.cancel = context.WithCancel(context.Background())
	return center
}

// targetOf returns the target that has a namespace's objects.
func (c *HandlerCenter) targetOf(gvr schema.GroupVersionResource, namespace string) (collection.Target, error) {
	if c.limits.Namespaces() == nil || namespace == "" {
		return collection.Target{GVR: gvr}, nil
	}
	return collection.Target{GVR: gvr, Namespace: namespace}, c.limits.Namespace(namespace)
}

// Run waits for ctx to end, then stops all handlers.
func (c *HandlerCenter) Run(ctx context.Context) error {
	<-ctx.Done()
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.running.Wait()
	return nil
}

// acquire returns a resource's slot, which is in use until the stream ends. started says that it is new.
func (c *HandlerCenter) acquire(stream *exchange.Stream, t collection.Target) (s *slot, started bool, err error) {
	for ctx := stream.Context(); ; {
		s, started, err = c.useUntil(stream.OnEnd, t)
		if err != nil || started || s.status.Load().gone == nil {
			return s, started, err
		}
		// That word may be out of date.
		select {
		case <-s.vacated:
		case <-ctx.Done():
			return nil, false, ctx.Err()
		}
	}
}

func (c *HandlerCenter) use(ctx context.Context, t collection.Target) (s *slot, started bool, err error) {
	return c.useUntil(func(release func()) { context.AfterFunc(ctx, release) }, t)
}

func (c *HandlerCenter) useUntil(onEnd func(func()), t collection.Target) (s *slot, started bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.ctx.Err(); err != nil {
		return nil, false, err
	}
	s = c.slots[t]
	if started = s == nil; started {
		if len(c.slots) >= maxHandlers {
			return nil, false, protocol.TooMany.Because("the cloud relays as many resources as it can")
		}
		s = c.start(t)
	}
	s.users++
	if s.idle != nil {
		s.idle.Stop()
	}
	onEnd(func() { c.release(s) })
	return s, started, nil
}

func (c *HandlerCenter) start(t collection.Target) *slot {
	ctx, stop := context.WithCancel(c.ctx)
	s := newSlot(c, t, stop)
	c.slots[t] = s
	c.running.Go(func() {
		defer close(s.vacated)
		s.run(ctx)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.vacate(s)
	})
	return s
}

// vacate needs mu held.
func (c *HandlerCenter) vacate(s *slot) {
	if c.slots[s.collection.Target] == s {
		delete(c.slots, s.collection.Target)
	}
	if s.idle != nil {
		s.idle.Stop()
	}
	s.stop()
}

func (c *HandlerCenter) release(s *slot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.users--
	if s.users > 0 || c.slots[s.collection.Target] != s {
		return
	}
	s.idle = time.AfterFunc(c.idleTime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if s.users == 0 {
			c.vacate(s)
		}
	})
}

// find returns nil for a resource that has no slot.
func (c *HandlerCenter) find(t collection.Target) *slot {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.slots[t]
}

// collectionOf is the slot's where there is one, as that knows whether the apiserver has asked for a wait.
func (c *HandlerCenter) collectionOf(t collection.Target) *collection.Collection {
	if s := c.find(t); s != nil {
		return s.collection
	}
	return collection.New(c.cluster, c.limits, t)
}

// readyHandler returns nil unless the resource has a handler that is current.
func (c *HandlerCenter) readyHandler(t collection.Target) *CommonResourceEventHandler {
	if s := c.find(t); s != nil {
		return s.status.Load().ready
	}
	return nil
}
