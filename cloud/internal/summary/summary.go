// Package summary follows a resource for the leader's controllers, and keeps only the few facts about each object that they need.
package summary

import (
	"context"
	"iter"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

const (
	// pageSize bounds the whole objects that are in memory at once.
	pageSize    = 250
	pageTimeout = time.Minute
	// Lists begin further apart while no watch outlasts the pause between them.
	shortestPause, longestPause = time.Second, 30 * time.Second
)

// Key names an object.
type Key = cache.ObjectName

// Cache has one T for each object of a collection, while somebody follows it. Like cluster.Cache, it lists again after every watch.
type Cache[T comparable] struct {
	// Fixed.
	list      func(context.Context, metav1.ListOptions) (runtime.Object, error)
	watch     func(context.Context, metav1.ListOptions) (watch.Interface, error)
	summarize func(runtime.Object) (Key, T, bool)

	// lifecycle is taken before mu.
	lifecycle sync.Mutex
	stop      func()

	mu        sync.RWMutex
	followers map[*Signal]struct{}
	// items is nil until the first list.
	items map[Key]T
}

// New returns a cache that nobody follows yet.
func New[Object metav1.Object, T comparable, List runtime.Object](from cluster.Collection[List], summarize func(Object) T) *Cache[T] {
	return &Cache[T]{
		list: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			ctx, cancel := context.WithTimeout(ctx, pageTimeout)
			defer cancel()
			return from.List(ctx, options)
		},
		watch: from.Watch,
		summarize: func(item runtime.Object) (key Key, summary T, ok bool) {
			object, ok := item.(Object)
			if !ok {
				return key, summary, false
			}
			return cache.MetaObjectToName(object), summarize(object), true
		},
		followers: map[*Signal]struct{}{},
	}
}

// Follow keeps the cache current until leave is called, and raises changed after each change of a summary.
// Followers share one watch, and the last to leave empties the cache.
func (c *Cache[T]) Follow(changed *Signal) (leave func()) {
	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.followers) == 0 {
		c.start()
	}
	c.followers[changed] = struct{}{}
	return func() { c.leave(changed) }
}

func (c *Cache[T]) start() {
	ctx, cancel := context.WithCancel(cluster.Quiet(context.Background()))
	var running sync.WaitGroup
	running.Go(func() { c.run(ctx) })
	c.stop = func() {
		cancel()
		running.Wait()
		c.replace(nil)
	}
}

func (c *Cache[T]) leave(follower *Signal) {
	c.lifecycle.Lock()
	defer c.lifecycle.Unlock()
	c.mu.Lock()
	delete(c.followers, follower)
	last := len(c.followers) == 0
	c.mu.Unlock()
	if last {
		c.stop()
	}
}

func (c *Cache[T]) run(ctx context.Context) {
	for pause := shortestPause; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		began := time.Now()
		version, err := c.relist(ctx)
		if err == nil {
			listed := time.Now()
			err = c.watchFrom(ctx, version)
			if time.Since(listed) > pause {
				pause = shortestPause
			}
		}
		if err != nil && ctx.Err() == nil {
			klog.V(1).InfoS("A controller cannot follow its objects yet", "cause", err.Error())
		}
		select {
		case <-time.After(max(pause-time.Since(began), shortestPause, cluster.RetryAfter(err))):
		case <-ctx.Done():
		}
	}
}

func (c *Cache[T]) relist(ctx context.Context) (version string, err error) {
	items := map[Key]T{}
	add := func(item runtime.Object) error {
		if key, summary, ok := c.summarize(item); ok {
			items[key] = summary
		}
		return nil
	}
	for options := (metav1.ListOptions{Limit: pageSize}); ; {
		page, err := c.list(ctx, options)
		if err != nil {
			return "", err
		}
		if err := meta.EachListItem(page, add); err != nil {
			return "", err
		}
		position, err := meta.ListAccessor(page)
		if err != nil {
			return "", err
		}
		options.Continue = position.GetContinue()
		if options.Continue == "" {
			c.replace(items)
			return position.GetResourceVersion(), nil
		}
	}
}

func (c *Cache[T]) watchFrom(ctx context.Context, version string) error {
	events, err := c.watch(ctx, metav1.ListOptions{ResourceVersion: version})
	if err != nil {
		return err
	}
	defer events.Stop()
	defer context.AfterFunc(ctx, events.Stop)()
	for event := range events.ResultChan() {
		key, summary, ok := c.summarize(event.Object)
		if !ok {
			return apierrors.FromObject(event.Object)
		}
		c.apply(event.Type, key, summary)
	}
	return nil
}

func (c *Cache[T]) replace(items map[Key]T) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.items = items
	c.raise()
}

func (c *Cache[T]) apply(event watch.EventType, key Key, summary T) {
	c.mu.Lock()
	defer c.mu.Unlock()
	before, known := c.items[key]
	switch {
	case event == watch.Deleted:
		delete(c.items, key)
	case known && before == summary:
		return
	default:
		c.items[key] = summary
	}
	c.raise()
}

func (c *Cache[T]) raise() {
	for follower := range c.followers {
		follower.Raise()
	}
}

// Synced says whether the cache has been filled. For a follower, it stays so.
func (c *Cache[T]) Synced() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.items != nil
}

// Get returns an object's summary.
func (c *Cache[T]) Get(key Key) (T, bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	summary, found := c.items[key]
	return summary, found
}

// Await waits until the cache shows the effect of a write. For an object that is not there, shows gets the zero T.
func (c *Cache[T]) Await(ctx context.Context, key Key, shows func(T) bool) error {
	const poll = 10 * time.Millisecond
	return wait.PollUntilContextCancel(ctx, poll, true, func(context.Context) (bool, error) {
		summary, _ := c.Get(key)
		return shows(summary), nil
	})
}

// All yields the summaries in no order. The loop's body must not block, or use this cache.
func (c *Cache[T]) All() iter.Seq2[Key, T] {
	return func(yield func(Key, T) bool) {
		c.mu.RLock()
		defer c.mu.RUnlock()
		for key, summary := range c.items {
			if !yield(key, summary) {
				return
			}
		}
	}
}
