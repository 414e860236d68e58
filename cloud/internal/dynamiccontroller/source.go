package dynamiccontroller

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// stepBuffer bounds the steps between the apiserver and the handler. That bounds
// the informer's own queues too, which have no limit.
const stepBuffer = 1024

// step is one thing that happened to a resource. With only a version, it is a bookmark.
type step struct {
	// number is the step's place in the true order, from 1. An object of the first list has 0.
	number  uint64
	version uint64

	// The first list.
	resource *protocol.Resource
	listed   []*record.Record

	// An event.
	record  *record.Record
	deleted bool
	readAt  time.Time

	// currentAt, with the first list or alone, is a time up to which the apiserver had nothing more to send.
	currentAt time.Time

	// The end of the history.
	end error
}

// GetObjectMeta lets the informer's cache hold steps in place of trees of maps.
func (s *step) GetObjectMeta() metav1.Object {
	return &metav1.ObjectMeta{Namespace: s.record.Namespace, Name: s.record.Name, ResourceVersion: formatVersion(s.version)}
}

// source runs a resource's informer, and turns what happens into numbered steps.
type source struct {
	// Fixed.
	api   api
	steps chan *step
	slots chan struct{}
	// nudge asks for a bookmark soon, and abandon for the end of the history.
	nudge, abandon chan struct{}

	// reached is the last version that the cluster was found at. It is guarded by asking.
	reached uint64
	asking  *semaphore.Weighted

	// mu is held while a step is numbered and handed over.
	mu   sync.Mutex
	last uint64
}

func newSource(from api) *source {
	return &source{
		api: from, steps: make(chan *step, stepBuffer), slots: make(chan struct{}, stepBuffer),
		asking: semaphore.NewWeighted(1), nudge: make(chan struct{}, 1), abandon: make(chan struct{}, 1),
	}
}

// clusterReached says whether the cluster is as far as a version. One answer serves all the nodes that come from another replica at once.
func (s *source) clusterReached(ctx context.Context, version uint64) (reached bool, err error) {
	if err := s.asking.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer s.asking.Release(1)
	if s.reached < version {
		s.reached, err = s.api.current(ctx)
	}
	return s.reached >= version, err
}

func (s *source) run(ctx context.Context) {
	resource, err := s.api.describe(ctx)
	if err != nil {
		s.note(ctx, &step{end: err})
		return
	}
	tapped := &tap{
		ctx: ctx, source: s, resource: resource, NamespaceableResourceInterface: s.api.cluster.Dynamic.Resource(s.api.gvr),
		changed: sets.New[string](), describedAt: time.Now(),
	}
	informer := dynamicinformer.NewFilteredDynamicInformer(tapped, s.api.gvr, s.api.namespace, 0, nil, nil).Informer()
	if err = informer.SetTransform(unwrap); err == nil {
		_, err = informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: s.onEvent, DeleteFunc: s.onEvent, UpdateFunc: func(_, next any) { s.onEvent(next) },
		})
	}
	if err == nil {
		// The tap reports every failure, and in the right order.
		err = informer.SetWatchErrorHandler(func(*cache.Reflector, error) {})
	}
	if err != nil {
		s.note(ctx, &step{end: err})
		return
	}
	informer.Run(ctx.Done())
}

// onEvent never blocks: the step has held a slot since it was numbered.
func (s *source) onEvent(object any) {
	if event, ok := object.(*step); ok && event.number != 0 {
		s.steps <- event
	}
}

// number gives a step the next place in the order, provided that handOver succeeds.
func (s *source) number(ctx context.Context, next *step, handOver func() bool) bool {
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	next.number = s.last + 1
	if !handOver() {
		s.released()
		return false
	}
	s.last++
	return true
}

// note passes on a step that the informer's callbacks would hide.
func (s *source) note(ctx context.Context, next *step) bool {
	return s.number(ctx, next, func() bool {
		s.steps <- next
		return true
	})
}

func (s *source) released() { <-s.slots }

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

const stepKey = "step"

// wrap dresses a step as the object that a dynamic informer expects, and unwrap undoes that.
func wrap(s *step) *unstructured.Unstructured {
	u := &unstructured.Unstructured{Object: map[string]any{stepKey: s}}
	u.SetResourceVersion(formatVersion(s.version))
	if s.record != nil {
		u.SetNamespace(s.record.Namespace)
		u.SetName(s.record.Name)
	}
	return u
}

func unwrap(object any) (any, error) {
	if u, ok := object.(*unstructured.Unstructured); ok {
		return u.Object[stepKey], nil
	}
	return object, nil
}
