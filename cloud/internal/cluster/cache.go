package cluster

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/pager"
	"k8s.io/klog/v2"
)

const (
	relistAfter = time.Second
	listTimeout = time.Minute
	// A long list is followed by a pause so many times as long, up to longestPause.
	pausePerList, longestPause = 10, 10 * time.Second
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

// ListAll returns a collection's objects by name, and its version. It asks for pages and names no selector,
// because only such a list is answered while the apiserver's cache of the resource is broken by one object elsewhere.
func ListAll[Object metav1.Object, List runtime.Object](ctx context.Context, from Collection[List]) (map[string]Object, string, error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return from.List(ctx, options)
	})
	list, _, err := pages.ListWithAlloc(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, "", err
	}
	objects := map[string]Object{}
	if err := meta.EachListItemWithAlloc(list, func(item runtime.Object) error {
		if object, ok := item.(Object); ok {
			objects[object.GetName()] = object
		}
		return nil
	}); err != nil {
		return nil, "", err
	}
	version, err := meta.NewAccessor().ResourceVersion(list)
	return objects, version, err
}

// Cache has some of the relay's own objects. It lists again after every watch. An informer would
// resume instead, and after a restore of the cluster wait in silence for a version that is long in coming.
// While it gets no watch, it lists every few seconds.
type Cache[Object metav1.Object] struct {
	// Fixed.
	list   func(context.Context) (map[string]Object, string, error)
	watch  func(ctx context.Context, from string) (watch.Interface, error)
	synced chan struct{}
	// tried is closed when a list has worked, or shown the collection to be broken.
	tried     chan struct{}
	noteTried func()

	broken atomic.Bool

	// Owned by Run. listed is the version of the last list, and pause follows that if no watch does.
	listed     string
	pause      time.Duration
	watchAfter time.Time

	mu      sync.RWMutex
	objects map[string]Object
}

// NewCache returns a cache of the objects that have a label or, with "", of all.
func NewCache[Object metav1.Object, List runtime.Object](from Collection[List], label string) *Cache[Object] {
	tried := make(chan struct{})
	return &Cache[Object]{
		tried: tried, noteTried: sync.OnceFunc(func() { close(tried) }),
		list: func(ctx context.Context) (map[string]Object, string, error) {
			objects, version, err := ListAll[Object](ctx, from)
			maps.DeleteFunc(objects, func(_ string, o Object) bool { return label != "" && !labels.Set(o.GetLabels()).Has(label) })
			return objects, version, err
		},
		watch: func(ctx context.Context, version string) (watch.Interface, error) {
			return from.Watch(ctx, metav1.ListOptions{LabelSelector: label, ResourceVersion: version})
		},
		synced: make(chan struct{}),
	}
}

// Run fills the cache until ctx ends.
func (c *Cache[Object]) Run(ctx context.Context, handlers Handlers[Object]) {
	for ctx = Quiet(ctx); ctx.Err() == nil; {
		err := c.relist(ctx, handlers)
		if err == nil && time.Now().After(c.watchAfter) {
			err = c.follow(ctx, handlers)
			c.watchAfter = time.Now().Add(RetryAfter(err))
		}
		if err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("Cannot follow the relay's own objects yet", "cause", err.Error())
		}
		select {
		case <-time.After(c.pause):
		case <-ctx.Done():
		}
	}
}

func (c *Cache[Object]) relist(ctx context.Context, handlers Handlers[Object]) error {
	const jitter = 1
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	began := time.Now()
	after, version, err := c.list(ctx)
	c.pause = max(wait.Jitter(relistAfter, jitter), RetryAfter(err))
	if err != nil {
		c.noteFailure(err)
		return err
	}
	c.listed, c.pause = version, max(c.pause, min(pausePerList*time.Since(began), longestPause))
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
	c.broken.Store(false)
	c.noteTried()
	for name, object := range after {
		if old, known := before[name]; !known || old.GetResourceVersion() != object.GetResourceVersion() {
			handlers.Changed(object)
		}
	}
	return nil
}

func (c *Cache[Object]) noteFailure(err error) {
	status, answered := errors.AsType[*apierrors.StatusError](err)
	if !answered || status.ErrStatus.Code != http.StatusInternalServerError {
		return
	}
	if !c.broken.Swap(true) {
		klog.InfoS("The apiserver cannot list the relay's own namespace", "cause", err.Error())
	}
	c.noteTried()
}

// Broken says that the apiserver fails the list, as it does over one object that it cannot decode. The cache may be out of date.
func (c *Cache[Object]) Broken() bool { return c.broken.Load() }

// AwaitFirstList returns false if ctx ends before the cache has been filled, or found broken.
func (c *Cache[Object]) AwaitFirstList(ctx context.Context) bool {
	select {
	case <-c.tried:
		return true
	case <-ctx.Done():
		return c.HasSynced()
	}
}

func (c *Cache[Object]) follow(ctx context.Context, handlers Handlers[Object]) error {
	from := c.listed
	events, err := c.open(ctx, handlers)
	if err != nil {
		return err
	}
	defer events.Stop()
	// Its first events would be older than the cache.
	if c.listed != from {
		return nil
	}
	for event := range events.ResultChan() {
		object, ok := event.Object.(Object)
		if !ok {
			return apierrors.FromObject(event.Object)
		}
		c.apply(event.Type, object)
		if event.Type != watch.Deleted {
			handlers.Changed(object)
		}
	}
	return nil
}

// open goes on listing while the client sits out the apiserver's Retry-After, which it does ten times.
func (c *Cache[Object]) open(ctx context.Context, handlers Handlers[Object]) (events watch.Interface, err error) {
	answered, from := make(chan struct{}), c.listed
	go func() {
		defer close(answered)
		events, err = c.watch(ctx, from)
	}()
	for {
		select {
		case <-answered:
			return events, err
		case <-time.After(c.pause):
			_ = c.relist(ctx, handlers) // the next one may work
		}
	}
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
