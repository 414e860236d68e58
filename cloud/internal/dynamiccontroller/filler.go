package dynamiccontroller

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// fillsAtOnce bounds a handler's lists for bodies.
	fillsAtOnce = 4
	// One list of the whole resource serves all waiting scopes if there are fewestForWide, and if
	// it is no larger than callBytes for each. That is about what the time of one call would bring.
	fewestForWide, callBytes = 8, 256 << 10
	// A list that no node waits for is followed by a rest, so many times as long and at least leastRest. Meanwhile more scopes gather.
	restPerList, leastRest = 4, 50 * time.Millisecond
)

// order asks for the bodies of one want. Its err is set before done is closed.
type order struct {
	want    *want
	matcher *selector.Matcher
	urgent  bool
	done    chan struct{}
	err     error
}

// filler decides when and how bodies are fetched that nobody wanted when the handler saw them.
type filler struct {
	// Fixed.
	handler *CommonResourceEventHandler
	changed chan struct{}

	mu sync.Mutex
	// orders has those that wait or are under way. A node waits for the urgent ones, and the others only make later changes smaller.
	orders        map[*want]*order
	urgent, later []*order
	// wide says that a list of the whole resource is under way, and resting that the later orders must wait.
	wide, resting bool
	// trouble is that of the last list.
	trouble *trouble
}

func newFiller(h *CommonResourceEventHandler) *filler {
	return &filler{handler: h, changed: make(chan struct{}, 1), orders: map[*want]*order{}}
}

// fill returns when the handler has all bodies of a listener whose want is firm.
func (f *filler) fill(ctx context.Context, l *SelectorListener) error {
	o := f.order(l, true)
	select {
	case <-o.done:
		return o.err
	case <-f.handler.done:
		return f.handler.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *filler) fillLater(l *SelectorListener) { f.order(l, false) }

func (f *filler) order(l *SelectorListener, urgent bool) *order {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer signal(f.changed)
	o := f.orders[l.want]
	if o == nil {
		// The order holds the want, since its bodies would be let go as they came if that ended.
		o = &order{want: f.handler.slot.wants.hold(l.selector, l.form, firm), matcher: l.matcher, done: make(chan struct{})}
		f.orders[o.want] = o
		f.later = append(f.later, o)
	}
	if !urgent || o.urgent {
		return o
	}
	o.urgent = true
	// It has just been added, as a rule.
	for i, waiting := range slices.Backward(f.later) {
		if waiting == o {
			f.later, f.urgent = slices.Delete(f.later, i, i+1), append(f.urgent, o)
			break
		}
	}
	return o
}

func (f *filler) run(ctx context.Context) {
	var lists sync.WaitGroup
	places := semaphore.NewWeighted(fillsAtOnce)
	for places.Acquire(ctx, 1) == nil {
		batch, urgent := f.take()
		if batch == nil {
			places.Release(1)
			select {
			case <-f.changed:
			case <-ctx.Done():
			}
			continue
		}
		lists.Go(func() {
			began := time.Now()
			f.finish(ctx, batch, f.handler.fetch(ctx, batch))
			places.Release(1)
			if !urgent {
				sleep(ctx, max(restPerList*time.Since(began), leastRest))
				f.endRest()
			}
		})
	}
	lists.Wait()
	f.mu.Lock()
	unserved := slices.Concat(f.urgent, f.later)
	f.mu.Unlock()
	f.finish(ctx, unserved, errPaused)
}

// take returns the orders for the next list, or nil. urgent says that a node waits for that.
func (f *filler) take() (batch []*order, urgent bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	urgent = len(f.urgent) > 0
	waiting := len(f.urgent) + len(f.later)
	switch {
	case waiting == 0 || !urgent && f.resting:
		return nil, false
	case !f.wide && waiting >= fewestForWide && int64(waiting)*callBytes >= f.handler.objects.bytes.Load():
		batch, f.wide = slices.Concat(f.urgent, f.later), true
		f.urgent, f.later = nil, nil
	case urgent:
		batch, f.urgent = []*order{f.urgent[0]}, f.urgent[1:]
	default:
		batch, f.later = []*order{f.later[0]}, f.later[1:]
	}
	f.resting = f.resting || !urgent
	return batch, urgent
}

func (f *filler) endRest() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.resting = false
	signal(f.changed)
}

func (f *filler) finish(ctx context.Context, batch []*order, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	s, before := f.handler.slot, f.trouble
	f.trouble = nil
	if ctx.Err() == nil && passes(err) {
		f.trouble = troubleAfter(before, s.center.cluster, s.collection.Target, err)
	}
	f.handler.metrics.troubles.replace(before, f.trouble)
	f.wide = f.wide && len(batch) == 1
	for _, o := range batch {
		o.err = err
		close(o.done)
		delete(f.orders, o.want)
		s.wants.release(o.want)
	}
	signal(f.changed)
}
