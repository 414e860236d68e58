package dynamiccontroller

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// inspectHold is how long an Inspect counts as a user of the informer.
const inspectHold = 30 * time.Second

// Inspection lets the cloud's own jobs read a handler's entries in their own goroutines. It has no body kept,
// and holds up no event. If the resource is not being followed, it shows nothing.
type Inspection struct{ handler *CommonResourceEventHandler }

// Object is what those jobs need to know of one.
type Object struct {
	UID, Node string
	// Deletion is the deletionTimestamp, or zero.
	Deletion time.Time
}

// Find returns the object with a key, or nil.
func (i Inspection) Find(key string) *Object {
	if i.handler == nil {
		return nil
	}
	e := i.handler.objects.find(key)
	if e == nil {
		return nil
	}
	found := &Object{UID: e.uid, Node: e.node}
	if e.deletion != nil {
		found.Deletion = *e.deletion
	}
	return found
}

// LastChange returns the version of the last event, or 0.
func (i Inspection) LastChange() uint64 {
	if i.handler == nil {
		return 0
	}
	return i.handler.lastChange.Load()
}

// Namespaces returns the namespaces to inspect one by one so as to see all that is relayed.
func (c *HandlerCenter) Namespaces() []string {
	if confined := c.limits.Namespaces(); confined != nil {
		return confined
	}
	return []string{metav1.NamespaceAll}
}

// Inspect starts the informer that has a namespace's objects if need be, and does not wait for it.
func (c *HandlerCenter) Inspect(gvr schema.GroupVersionResource, namespace string) Inspection {
	t, outside := c.targetOf(gvr, namespace)
	if outside != nil {
		return Inspection{}
	}
	ctx, cancel := context.WithCancel(c.ctx)
	time.AfterFunc(inspectHold, cancel)
	_, _, _ = c.use(ctx, t) // the caller has other ways
	return Inspection{c.readyHandler(t)}
}

// Peek is Inspect for an informer that is running anyway.
func (c *HandlerCenter) Peek(gvr schema.GroupVersionResource, namespace string) Inspection {
	t, _ := c.targetOf(gvr, namespace) // none runs outside the limits
	return Inspection{c.readyHandler(t)}
}
