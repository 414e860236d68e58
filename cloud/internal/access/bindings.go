package access

import (
	"context"
	"maps"
	"path"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// The cloud remembers so many places that it may not read, and asks again after a pause.
	maxBlind, blindPause = 1 << 14, time.Minute
	// pollUpTo is how many bound objects of a resource are asked for one by one. More get an informer.
	pollUpTo = 32
)

// bindings ends streams with the objects that their tokens are bound to.
type bindings struct {
	// Fixed.
	cluster    *cluster.Cluster
	center     *dynamiccontroller.HandlerCenter
	confirming *semaphore.Weighted
	// blind has the places where the cloud may not read bound objects.
	blind *lru.Cache

	mu      sync.Mutex
	streams map[binding]map[*exchange.Stream]struct{}
	// endings counts the bound objects that were found to be gone.
	endings int
}

func newBindings(c *cluster.Cluster, center *dynamiccontroller.HandlerCenter) *bindings {
	return &bindings{
		cluster: c, center: center, confirming: semaphore.NewWeighted(pollUpTo), blind: lru.New(maxBlind),
		streams: map[binding]map[*exchange.Stream]struct{}{},
	}
}

// unseen says whether the cloud was refused its last look at the place of a bound object.
func (all *bindings) unseen(b binding) bool { return !all.refusedAt(b).IsZero() }

func (all *bindings) refusedAt(b binding) time.Time {
	found, _ := all.blind.Get(b.place())
	at, _ := found.(time.Time)
	return at
}

// bind makes a stream end with some objects, if they are there.
func (all *bindings) bind(s *exchange.Stream, bound []binding) error {
	all.mu.Lock()
	// An object counts as fine while it has streams, so none may join those of one that was found gone meanwhile.
	for checkedAt := -1; checkedAt != all.endings; {
		checkedAt = all.endings
		all.mu.Unlock()
		if err := all.check(s.Context(), bound); err != nil {
			return err
		}
		all.mu.Lock()
	}
	defer all.mu.Unlock()
	for _, b := range bound {
		if all.streams[b] == nil {
			all.streams[b] = map[*exchange.Stream]struct{}{}
		}
		all.streams[b][s] = struct{}{}
		s.OnEnd(func() { all.unbind(s, b) })
	}
	return nil
}

func (all *bindings) unbind(s *exchange.Stream, b binding) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.streams[b], s)
	if len(all.streams[b]) == 0 {
		delete(all.streams, b)
	}
}

// end ends the streams of an object that is gone.
func (all *bindings) end(b binding, why error) {
	all.mu.Lock()
	gone := slices.Collect(maps.Keys(all.streams[b]))
	delete(all.streams, b)
	all.endings++
	all.mu.Unlock()
	for _, s := range gone {
		endGrant(s, why)
	}
}

func (all *bindings) check(ctx context.Context, bound []binding) error {
	for _, b := range bound {
		if err := all.checkOne(ctx, b); err != nil {
			return err
		}
	}
	return nil
}

// checkOne asks for few objects at a time. When a fleet reconnects, those who
// have had to wait find that another has asked already, or start an informer.
func (all *bindings) checkOne(ctx context.Context, b binding) error {
	if all.knownFine(b, all.center.Peek) {
		return nil
	}
	if !all.confirming.TryAcquire(1) {
		if err := all.confirming.Acquire(ctx, 1); err != nil {
			return err
		}
		if all.knownFine(b, all.center.Inspect) {
			all.confirming.Release(1)
			return nil
		}
	}
	defer all.confirming.Release(1)
	return all.confirm(ctx, b)
}

func (all *bindings) knownFine(b binding, look func(schema.GroupVersionResource, string) dynamiccontroller.Inspection) bool {
	all.mu.Lock()
	fine := all.streams[b] != nil
	all.mu.Unlock()
	return fine || b.judge(look(b.place().gvr(), b.namespace).Find(b.key())) == nil
}

// confirm asks the apiserver itself, as an informer may not have a new object yet.
func (all *bindings) confirm(ctx context.Context, b binding) error {
	if time.Since(all.refusedAt(b)) < blindPause {
		return nil
	}
	at := path.Join("/api/v1", b.Resource, b.Name)
	if b.namespace != "" {
		at = path.Join("/api/v1/namespaces", b.namespace, b.Resource, b.Name)
	}
	notReady := all.cluster.Ready(ctx)
	body, err := all.cluster.Get(ctx, at, nil, protocol.MaxObject)
	switch {
	case err == nil:
		all.blind.Remove(b.place())
		object, err := record.Parse(body)
		if err != nil {
			return err
		}
		return b.judge(&dynamiccontroller.Object{UID: object.UID, Node: object.Node, Deletion: satoken.DeletionOf(body)})
	case notReady != nil:
		return notReady
	case apierrors.IsNotFound(err):
		return b.judge(nil)
	case apierrors.IsForbidden(err):
		all.blind.Add(b.place(), time.Now())
		klog.V(1).InfoS("A grant lasts until it expires, as the cloud may not read what its token is bound to", "resource", b.Resource, "key", b.key())
		return nil
	}
	return err
}

// sweep looks at every bound object once.
func (all *bindings) sweep(ctx context.Context) {
	byPlace, counts := map[place][]binding{}, map[string]int{}
	all.mu.Lock()
	for b := range all.streams {
		byPlace[b.place()] = append(byPlace[b.place()], b)
		counts[b.Resource]++
	}
	all.mu.Unlock()
	checks := newLane(atOnce)
	defer checks.wait()
	for at, doubtful := range byPlace {
		look := all.center.Peek
		if counts[at.resource] > pollUpTo {
			look = all.center.Inspect
		}
		objects := look(at.gvr(), at.namespace)
		doubtful = slices.DeleteFunc(doubtful, func(b binding) bool { return b.judge(objects.Find(b.key())) == nil })
		for _, b := range doubtful {
			checks.start(ctx, func() {
				if err := all.confirm(ctx, b); protocol.CallerGone.Is(err) {
					all.end(b, err)
				}
			})
		}
	}
}
