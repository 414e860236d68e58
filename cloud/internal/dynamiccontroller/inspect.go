package dynamiccontroller

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/internal/record"
)

// inspectHold is how long an Inspect counts as a user of the informer.
const inspectHold = 30 * time.Second

// Inspect lets the cloud's own jobs share the informers. It starts the resource's
// if need be, and says whether that was ready. If so, look has been called with
// the objects by key, and the version of their last change. It must not keep the map.
func (c *HandlerCenter) Inspect(gvr schema.GroupVersionResource, look func(objects map[string]*record.Record, changed uint64)) bool {
	ctx, cancel := context.WithCancel(c.ctx)
	time.AfterFunc(inspectHold, cancel)
	s, usable, err := c.use(ctx, gvr)
	if err != nil || !usable {
		return false
	}
	return s.handler.inspect(look)
}

// Peek is Inspect for an informer that is running anyway.
func (c *HandlerCenter) Peek(gvr schema.GroupVersionResource, look func(objects map[string]*record.Record, changed uint64)) bool {
	c.mu.Lock()
	s := c.handlers[gvr]
	c.mu.Unlock()
	return s != nil && s.handler.inspect(look)
}

func (h *CommonResourceEventHandler) inspect(look func(map[string]*record.Record, uint64)) bool {
	select {
	case <-h.synced:
	default:
		return false
	}
	return h.do(func() {
		changed := h.history.floor
		if n := len(h.history.events); n > 0 {
			changed = h.history.events[n-1].version
		}
		look(h.objects.byKey, changed)
	}) == nil
}
