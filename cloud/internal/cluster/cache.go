package cluster

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// Collection is a typed client of one resource in one namespace.
type Collection[List runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (List, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// NewCache returns a cache of the relay's own objects that a label selector picks.
func NewCache[List runtime.Object](from Collection[List], example runtime.Object, labels string) cache.SharedIndexInformer {
	// The informer stops its watch itself, and the functions with a context are newer than KubeEdge's client-go.
	ctx := Quiet(context.Background())
	return cache.NewSharedIndexInformer(&cache.ListWatch{
		ListFunc: func(options metav1.ListOptions) (runtime.Object, error) {
			options.LabelSelector = labels
			return from.List(ctx, options)
		},
		WatchFunc: func(options metav1.ListOptions) (watch.Interface, error) {
			options.LabelSelector = labels
			return from.Watch(ctx, options)
		},
	}, example, 0, nil)
}

// Follow starts filling a cache, until ctx ends. changed gets each object that is added or updated.
func Follow[Object runtime.Object](ctx context.Context, c cache.SharedIndexInformer, changed func(Object)) error {
	added := func(object any) {
		if typed, ok := object.(Object); ok {
			changed(typed)
		}
	}
	if _, err := c.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: added, UpdateFunc: func(_, next any) { added(next) }}); err != nil {
		return err
	}
	// Nobody waits for it: when the apiserver is down, it may sleep through its stop for half a minute.
	go c.Run(ctx.Done())
	return nil
}

// Cached returns nil for an object that the cache does not have.
func Cached[Object runtime.Object](c cache.SharedIndexInformer, namespace, name string) Object {
	object, _, _ := c.GetStore().GetByKey(namespace + "/" + name) // the store does not fail
	typed, _ := object.(Object)
	return typed
}
