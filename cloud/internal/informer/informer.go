// Package informer turns one resource into an unbroken history of steps, on a dynamic shared informer.
//
// An informer's callbacks hide relists and bookmarks, keep no order between objects, and sit behind a queue
// without a bound. So it runs on a client of this package's, the tap, which numbers all that happens and lets
// only so much be under way. Changes take the detour through the informer, and are put back in order behind it.
// The first list does not, so the informer's cache has no more than a name for each object that has changed.
package informer

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"

	"github.com/metarelay/metarelay/cloud/internal/collection"
)

// So many steps, or bytes of objects, may be between the apiserver and the reader. A larger object travels alone.
const maxSteps, maxBytes = 1024, 4 << 20

// Informer follows one resource through one history.
type Informer struct {
	// Fixed.
	collection *collection.Collection
	steps      chan *Step
	room       *semaphore.Weighted
	// nudge asks for a bookmark soon, and abandon for the end of the history.
	nudge   chan struct{}
	abandon chan error

	// numbered is owned by whoever follows the resource.
	numbered uint64

	mu sync.Mutex
	// early has the steps that wait for an earlier one.
	early    map[uint64]*Step
	released uint64
}

// New returns an informer that must be Run.
func New(of *collection.Collection) *Informer {
	return &Informer{
		collection: of, steps: make(chan *Step, maxSteps), room: semaphore.NewWeighted(maxBytes),
		nudge: make(chan struct{}, 1), abandon: make(chan error, 1), early: map[uint64]*Step{},
	}
}

// Steps come in the true order. Each must be passed to Taken.
func (i *Informer) Steps() <-chan *Step { return i.steps }

// Taken makes room for more steps.
func (i *Informer) Taken(s *Step) { i.room.Release(weightOf(s)) }

func weightOf(s *Step) int64 { return int64(min(max(s.Record.Size(), maxBytes/maxSteps), maxBytes)) }

// Nudge asks for a Bookmark and a Current within seconds.
func (i *Informer) Nudge() {
	select {
	case i.nudge <- struct{}{}:
	default:
	}
}

// Abandon ends the history, for a reason that only a new list mends.
func (i *Informer) Abandon(why string) {
	select {
	case i.abandon <- interrupted(why):
	default:
	}
}

// Run blocks until ctx ends.
func (i *Informer) Run(ctx context.Context) {
	client := &tap{ctx: ctx, informer: i, follower: &follower{Informer: i}}
	shared := dynamicinformer.NewFilteredDynamicInformer(client, i.collection.GVR, i.collection.Namespace, 0, nil, nil).Informer()
	err := shared.SetTransform(unwrap)
	if err == nil {
		_, err = shared.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: i.onChange, UpdateFunc: func(_, next any) { i.onChange(next) }})
	}
	if err == nil {
		// The tap reports every failure, and in the right order.
		err = shared.SetWatchErrorHandler(func(*cache.Reflector, error) {})
	}
	if err != nil {
		i.note(ctx, &Step{Kind: End, Err: err})
		return
	}
	shared.Run(ctx.Done())
}

func (i *Informer) onChange(object any) {
	if c, ok := object.(*carrier); ok {
		i.arrive(c.step.Swap(nil))
	}
}

// number waits for room, and gives a step the next place in the order. It fails only when ctx has ended.
func (i *Informer) number(ctx context.Context, s *Step) error {
	if err := i.room.Acquire(ctx, weightOf(s)); err != nil {
		return err
	}
	i.numbered++
	s.number = i.numbered
	return nil
}

// note passes on a step without the detour.
func (i *Informer) note(ctx context.Context, s *Step) {
	if i.number(ctx, s) == nil {
		i.arrive(s)
	}
}

// arrive never blocks, since the step has had its room since it was numbered.
func (i *Informer) arrive(s *Step) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if s != nil {
		i.early[s.number] = s
	}
	for i.early[i.released+1] != nil {
		i.released++
		i.steps <- i.early[i.released]
		delete(i.early, i.released)
	}
}
