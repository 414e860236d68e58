// Package dynamiccontroller keeps nodes' views current. Its HandlerCenter lazily
// makes one CommonResourceEventHandler per resource, on a dynamic shared
// informer, and each handler fans its events out to SelectorListeners.
package dynamiccontroller

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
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
	deliver  func(exchange.Delivery)
	idleTime time.Duration
	metrics  metrics
	ctx      context.Context
	cancel   context.CancelFunc

	mu       sync.Mutex
	handlers map[schema.GroupVersionResource]*slot
	running  sync.WaitGroup
}

type slot struct {
	handler *CommonResourceEventHandler
	stop    context.CancelFunc
	vacated chan struct{}
	users   int
	idle    *time.Timer
}

type metrics struct {
	informers, listeners prometheus.Gauge
	events, breaks       prometheus.Counter
	catchUps             *prometheus.CounterVec
}

// NewHandlerCenter returns a center whose handlers send through deliver.
func NewHandlerCenter(c *cluster.Cluster, deliver func(exchange.Delivery), idleTime time.Duration, registry prometheus.Registerer) *HandlerCenter {
	with := promauto.With(registry)
	center := &HandlerCenter{cluster: c, deliver: deliver, idleTime: idleTime, handlers: map[schema.GroupVersionResource]*slot{}, metrics: metrics{
		informers: with.NewGauge(prometheus.GaugeOpts{Name: "metarelay_cloud_informers", Help: "Running informers."}),
		listeners: with.NewGauge(prometheus.GaugeOpts{Name: "metarelay_cloud_listeners", Help: "Live views of the connected nodes."}),
		events:    with.NewCounter(prometheus.CounterOpts{Name: "metarelay_cloud_events_total", Help: "Events received from the apiserver."}),
		breaks:    with.NewCounter(prometheus.CounterOpts{Name: "metarelay_cloud_relists_total", Help: "Informers whose history broke, so that their listeners had to catch up."}),
		catchUps:  with.NewCounterVec(prometheus.CounterOpts{Name: "metarelay_cloud_catch_ups_total", Help: "Catch-ups of views, by method."}, []string{"method"}),
	}}
	center.ctx, center.cancel = context.WithCancel(context.Background())
	return center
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
func (c *HandlerCenter) acquire(ctx context.Context, gvr schema.GroupVersionResource) (*CommonResourceEventHandler, error) {
	for {
		s, usable, err := c.use(ctx, gvr)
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
func (c *HandlerCenter) use(ctx context.Context, gvr schema.GroupVersionResource) (s *slot, usable bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.ctx.Err(); err != nil {
		return nil, false, err
	}
	if s = c.handlers[gvr]; s == nil {
		if len(c.handlers) >= maxHandlers {
			return nil, false, protocol.TooMany.Because("the cloud relays as many resources as it can")
		}
		s = c.start(gvr)
	}
	if s.handler.ended() {
		return s, false, nil
	}
	if s.users++; s.idle != nil {
		s.idle.Stop()
	}
	context.AfterFunc(ctx, func() { c.release(gvr, s) })
	return s, true, nil
}

func (c *HandlerCenter) start(gvr schema.GroupVersionResource) *slot {
	ctx, stop := context.WithCancel(c.ctx)
	s := &slot{handler: newHandler(c, gvr), stop: stop, vacated: make(chan struct{})}
	c.handlers[gvr] = s
	c.running.Go(func() {
		defer close(s.vacated)
		defer stop()
		c.metrics.informers.Inc()
		s.handler.run(ctx)
		c.metrics.informers.Dec()
		klog.V(1).InfoS("An informer stopped", "resource", gvr.String(), "cause", s.handler.err)
		select {
		case <-time.After(restartPause):
		case <-ctx.Done():
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.vacate(gvr, s)
	})
	return s
}

func (c *HandlerCenter) vacate(gvr schema.GroupVersionResource, s *slot) {
	if c.handlers[gvr] == s {
		delete(c.handlers, gvr)
	}
	if s.idle != nil {
		s.idle.Stop()
	}
}

func (c *HandlerCenter) release(gvr schema.GroupVersionResource, s *slot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.users--; s.users > 0 || s.handler.ended() {
		return
	}
	s.idle = time.AfterFunc(c.idleTime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if s.users == 0 {
			c.vacate(gvr, s)
			s.stop()
		}
	})
}

// has says whether a resource has a handler now.
func (c *HandlerCenter) has(gvr schema.GroupVersionResource) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.handlers[gvr] != nil
}
