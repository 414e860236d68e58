// Package dynamiccontroller keeps nodes' views current. Its HandlerCenter lazily
// makes one CommonResourceEventHandler per resource, on a dynamic shared
// informer, and each handler fans its events out to SelectorListeners.
package dynamiccontroller

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/reach"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxHandlers bounds the resources relayed at once.
	maxHandlers = 2048
	// restartPause separates a resource's handlers, so that one that keeps failing does not hammer the apiserver.
	restartPause = 200 * time.Millisecond
)

// HandlerCenter makes a handler when a resource gets its first user, and stops
// it when it has had none for the idle time.
type HandlerCenter struct {
	// Fixed.
	cluster  *cluster.Cluster
	limits   reach.Limits
	deliver  func(exchange.Delivery)
	idleTime time.Duration
	metrics  metrics
	ctx      context.Context
	cancel   context.CancelFunc

	mu       sync.Mutex
	handlers map[target]*slot
	// forbidden is when each target that the cloud's own jobs inspect was last refused to them.
	forbidden map[target]time.Time
	running   sync.WaitGroup
}

type slot struct {
	handler   *CommonResourceEventHandler
	stop      context.CancelFunc
	vacated   chan struct{}
	users     int
	inspected bool
	idle      *time.Timer
}

// NewHandlerCenter returns a center whose handlers send through deliver.
func NewHandlerCenter(c *cluster.Cluster, limits reach.Limits, deliver func(exchange.Delivery), idleTime time.Duration, registry prometheus.Registerer) *HandlerCenter {
	center := &HandlerCenter{
		cluster: c, limits: limits, deliver: deliver, idleTime: idleTime, metrics: newMetrics(registry),
		handlers: map[target]*slot{}, forbidden: map[target]time.Time{},
	}
	center.ctx, center.cancel = context.WithCancel(context.Background())
	return center
}

func (c *HandlerCenter) api(t target) api { return api{c.cluster, c.limits, t} }

// targetOf returns the target that has a namespace's objects.
func (c *HandlerCenter) targetOf(gvr schema.GroupVersionResource, namespace string) (target, error) {
	if c.limits.Namespaces() == nil || namespace == "" {
		return target{gvr: gvr}, nil
	}
	return target{gvr, namespace}, c.limits.Namespace(namespace)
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

// acquire returns a resource's handler once it has synced. The handler is in use until ctx ends.
func (c *HandlerCenter) acquire(ctx context.Context, t target) (*CommonResourceEventHandler, error) {
	for {
		s, usable, err := c.use(ctx, t)
		if err != nil {
			return nil, err
		}
		if !usable {
			select {
			case <-s.vacated:
				continue
			case <-ctx.Done():
				return nil, ctx.Err()
			}
		}
		select {
		case <-s.handler.synced:
			return s.handler, nil
		case <-s.handler.done:
			return nil, s.handler.err
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// use counts a user of the resource's slot, unless its handler has ended.
func (c *HandlerCenter) use(ctx context.Context, t target) (s *slot, usable bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.ctx.Err(); err != nil {
		return nil, false, err
	}
	if s = c.handlers[t]; s == nil {
		if len(c.handlers) >= maxHandlers {
			return nil, false, protocol.TooMany.Because("the cloud relays as many resources as it can")
		}
		s = c.start(t)
	}
	if s.handler.ended() {
		return s, false, nil
	}
	if s.users++; s.idle != nil {
		s.idle.Stop()
	}
	context.AfterFunc(ctx, func() { c.release(t, s) })
	return s, true, nil
}

func (c *HandlerCenter) start(t target) *slot {
	ctx, stop := context.WithCancel(c.ctx)
	s := &slot{handler: newHandler(c.api(t), c), stop: stop, vacated: make(chan struct{})}
	c.handlers[t] = s
	c.running.Go(func() {
		defer close(s.vacated)
		defer stop()
		c.metrics.informers.Inc()
		s.handler.run(ctx)
		c.metrics.informers.Dec()
		klog.V(1).InfoS("An informer stopped", "resource", t.gvr.String(), "namespace", t.namespace, "cause", s.handler.err)
		select {
		case <-time.After(restartPause):
		case <-ctx.Done():
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.vacate(t, s); s.inspected && protocol.CloudForbidden.Is(s.handler.err) {
			c.forbidden[t] = time.Now()
		}
	})
	return s
}

func (c *HandlerCenter) vacate(t target, s *slot) {
	if c.handlers[t] == s {
		delete(c.handlers, t)
	}
	if s.idle != nil {
		s.idle.Stop()
	}
}

func (c *HandlerCenter) release(t target, s *slot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.users--; s.users > 0 || s.handler.ended() {
		return
	}
	s.idle = time.AfterFunc(c.idleTime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if s.users == 0 {
			c.vacate(t, s)
			s.stop()
		}
	})
}

// has says whether a resource has a handler now.
func (c *HandlerCenter) has(t target) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handlers[t] != nil
}
