package dynamiccontroller

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/internal/record"
)

const (
	// inspectHold is how long an Inspect counts as a user of the informer.
	inspectHold = 30 * time.Second
	// forbiddenPause is how long Inspect leaves alone what the cloud may not read.
	forbiddenPause = time.Minute
)

// Look gets objects by key, and the version of their last change. It must not keep the map.
type Look func(objects map[string]*record.Record, changed uint64)

// Namespaces returns the namespaces to inspect one by one so as to see all that is relayed.
func (c *HandlerCenter) Namespaces() []string {
	if confined := c.limits.Namespaces(); confined != nil {
		return confined
	}
	return []string{metav1.NamespaceAll}
}

// Inspect lets the cloud's own jobs share the informers. It starts the one that
// has a namespace's objects if need be, and calls look if that is ready.
func (c *HandlerCenter) Inspect(gvr schema.GroupVersionResource, namespace string, look Look) {
	t, outside := c.targetOf(gvr, namespace)
	c.mu.Lock()
	refusedAt := c.forbidden[t]
	c.mu.Unlock()
	if outside != nil || time.Since(refusedAt) < forbiddenPause {
		return
	}
	ctx, cancel := context.WithCancel(c.ctx)
	time.AfterFunc(inspectHold, cancel)
	if s, usable, _ := c.use(ctx, t); usable { // the caller has other ways
		c.mu.Lock()
		s.inspected = true
		c.mu.Unlock()
		s.handler.inspect(look)
	}
}

// Peek is Inspect for an informer that is running anyway.
func (c *HandlerCenter) Peek(gvr schema.GroupVersionResource, namespace string, look Look) {
	t, _ := c.targetOf(gvr, namespace) // none runs outside the limits
	c.mu.Lock()
	s := c.handlers[t]
	c.mu.Unlock()
	if s != nil {
		s.handler.inspect(look)
	}
}

func (h *CommonResourceEventHandler) inspect(look Look) {
	select {
	case <-h.synced:
	default:
		return
	}
	_ = h.do(func() { // an ended handler has nothing to show
		changed := h.history.floor
		if n := len(h.history.events); n > 0 {
			changed = h.history.events[n-1].version
		}
		look(h.objects.byKey, changed)
	})
}
