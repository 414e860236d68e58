package cluster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
)

const (
	relistAfter = time.Second
	listTimeout = time.Minute
)

// Collection is a typed client of one resource in one namespace.
type Collection[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Handlers hear of a cache's changes, on its goroutine.
type Handlers[Object metav1.Object] struct {
	// Changed gets each object that was added or updated.
	Changed func(Object)
	// Relisted, if set, gets the objects by name, as they were and as a new list has them, before the cache changes.
	Relisted func(before, after map[string]Object)
}

// Cache has some of the relay's own objects. It lists again after every watch. An informer would
// resume instead, and after a restore of the cluster wait in silence for a version that is long in coming.
type Cache[Object metav1.Object] struct {
	// Fixed.
	list   func(context.Context) (runtime.Object, error)
	watch  func(ctx context.Context, from string) (watch.Interface, error)
	synced chan struct{}

	mu      sync.RWMutex
	objects map[string]Object
}

// NewCache returns a cache of the objects that a label selector picks.
func NewCache[Object metav1.Object, List runtime.Object](from Collection[List], labels string) *Cache[Object] {
	return &Cache[Object]{
		list: func(ctx context.Context) (runtime.Object, error) {
			return from.List(ctx, metav1.ListOptions{LabelSelector: labels})
		},
		watch: func(ctx context.Context, version string) (watch.Interface, error) {
			return from.Watch(ctx, metav1.ListOptions{LabelSelector: labels, ResourceVersion: version})
		},
		synced: make(chan struct{}),
	}
}

// Run fills the cache until ctx ends.
func (c *Cache[Object]) Run(ctx context.Context, handlers Handlers[Object]) {
	const jitter = 1
	wait.JitterUntilWithContext(Quiet(ctx), func(ctx context.Context) {
		version, err := c.relist(ctx, handlers)
		if err == nil {
			err = c.follow(ctx, version, handlers.Changed)
		}
		if err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("Cannot follow the relay's own objects yet", "cause", err.Error())
		}
	}, relistAfter, jitter, true)
}

func (c *Cache[Object]) relist(ctx context.Context, handlers Handlers[Object]) (version string, err error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	list, err := c.list(ctx)
	if err != nil {
		return "", err
	}
	after := map[string]Object{}
	if err := meta.EachListItemWithAlloc(list, func(item runtime.Object) error {
		if object, ok := item.(Object); ok {
			after[object.GetName()] = object
		}
		return nil
	}); err != nil {
		return "", err
	}
	before := c.objects // only this goroutine writes it
	if handlers.Relisted != nil {
		handlers.Relisted(before, after)
	}
	c.mu.Lock()
	c.objects = after
	c.mu.Unlock()
	if before == nil {
		close(c.synced)
	}
	for name, object := range after {
		if old, known := before[name]; !known || old.GetResourceVersion() != object.GetResourceVersion() {
			handlers.Changed(object)
		}
	}
	return meta.NewAccessor().ResourceVersion(list)
}

func (c *Cache[Object]) follow(ctx context.Context, from string, changed func(Object)) error {
	events, err := c.watch(ctx, from)
	if err != nil {
		return err
	}
	defer events.Stop()
	for event := range events.ResultChan() {
		object, ok := event.Object.(Object)
		if !ok { // an error, which a new list mends
			return nil
		}
		c.apply(event.Type, object)
		if event.Type != watch.Deleted {
			changed(object)
		}
	}
	return nil
}

func (c *Cache[Object]) apply(event watch.EventType, object Object) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if event == watch.Deleted {
		delete(c.objects, object.GetName())
	} else {
		c.objects[object.GetName()] = object
	}
}

// HasSynced says whether the cache has been filled.
func (c *Cache[Object]) HasSynced() bool {
	select {
	case <-c.synced:
		return true
	default:
		return false
	}
}

// AwaitSync returns false if ctx ends before the cache has been filled.
func (c *Cache[Object]) AwaitSync(ctx context.Context) bool {
	select {
	case <-c.synced:
	case <-ctx.Done():
	}
	return c.HasSynced()
}

// Get returns nil for an object that the cache does not have.
func (c *Cache[Object]) Get(name string) Object {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.objects[name]
}

// List returns the objects in no order.
func (c *Cache[Object]) List() []Object {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.Collect(maps.Values(c.objects))
}
