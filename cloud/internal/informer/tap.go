package informer

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
)

var errNoStreaming = errors.New("the tap does not stream lists")

// tap is the dynamic client of one informer, which gets one list and one watch that does not end. No other call is made of it.
type tap struct {
	dynamic.NamespaceableResourceInterface
	ctx      context.Context
	informer *Informer
	follower *follower
}

func (t *tap) Resource(schema.GroupVersionResource) dynamic.NamespaceableResourceInterface { return t }

func (t *tap) Namespace(string) dynamic.ResourceInterface { return t }

// IsWatchListSemanticsUnSupported has client-go call List at once.
func (t *tap) IsWatchListSemanticsUnSupported() bool { return true }

// end notes the end of the history, and keeps the informer from trying anything else.
func (t *tap) end(err error) error {
	t.informer.note(t.ctx, &Step{Kind: End, Err: err})
	<-t.ctx.Done()
	return t.ctx.Err()
}

func (t *tap) List(context.Context, metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	if err := t.follower.list(t.ctx); err != nil {
		return nil, t.end(err)
	}
	list := &unstructured.UnstructuredList{}
	list.SetResourceVersion(strconv.FormatUint(t.follower.version, 10))
	return list, nil
}

func (t *tap) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	if options.SendInitialEvents != nil {
		return nil, errNoStreaming
	}
	w := &tappedWatch{results: make(chan watch.Event), stopped: make(chan struct{})}
	ctx, cancel := context.WithCancel(t.ctx)
	w.cancel = cancel
	go func() {
		defer close(w.stopped)
		err := t.follower.follow(ctx, func(kind watch.EventType, s *Step) { t.pass(ctx, w, kind, s) })
		t.informer.note(t.ctx, &Step{Kind: End, Err: err})
	}()
	return w, nil
}

// pass sends a change on its detour. The informer would drop the deletion of an object that it has not seen, so that goes beside it.
func (t *tap) pass(ctx context.Context, w *tappedWatch, kind watch.EventType, s *Step) {
	if t.informer.number(ctx, s) != nil {
		return
	}
	c := &carrier{namespace: strings.Clone(s.Record.Namespace), name: strings.Clone(s.Record.Name), version: s.Version}
	if kind == watch.Deleted {
		t.informer.arrive(s)
	} else {
		c.step.Store(s)
	}
	select {
	case w.results <- watch.Event{Type: kind, Object: c.wrap()}:
	case <-ctx.Done():
	}
}

type tappedWatch struct {
	results chan watch.Event
	cancel  context.CancelFunc
	stopped chan struct{}
}

func (w *tappedWatch) ResultChan() <-chan watch.Event { return w.results }

func (w *tappedWatch) Stop() {
	w.cancel()
	<-w.stopped
}

// carrier takes a step through the informer, and stays in its cache without that.
type carrier struct {
	namespace, name string
	version         uint64
	step            atomic.Pointer[Step]
}

// GetObjectMeta gives the informer its key.
func (c *carrier) GetObjectMeta() metav1.Object {
	return &metav1.ObjectMeta{Namespace: c.namespace, Name: c.name, ResourceVersion: strconv.FormatUint(c.version, 10)}
}

const carrierKey = "carrier"

// wrap dresses a carrier as the object that a dynamic informer expects, and unwrap undoes that.
func (c *carrier) wrap() *unstructured.Unstructured {
	u := &unstructured.Unstructured{Object: map[string]any{carrierKey: c}}
	u.SetResourceVersion(strconv.FormatUint(c.version, 10))
	u.SetNamespace(c.namespace)
	u.SetName(c.name)
	return u
}

func unwrap(object any) (any, error) {
	if u, ok := object.(*unstructured.Unstructured); ok {
		return u.Object[carrierKey], nil
	}
	return object, nil
}
