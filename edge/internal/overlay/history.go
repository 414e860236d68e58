package overlay

import (
	"context"
	"reflect"
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/pods"
)

// keptFacts is how many changes a client may miss between two watches.
const keptFacts = 8

// history has the last few facts.
type history struct {
	// Fixed.
	started time.Time

	mu sync.Mutex
	// recent ends with the present.
	recent []*facts
}

func newHistory() *history {
	return &history{started: time.Now(), recent: []*facts{{replaced: make(chan struct{})}}}
}

func (h *history) add(next *facts) {
	h.mu.Lock()
	defer h.mu.Unlock()
	last := h.recent[len(h.recent)-1]
	next.generation, next.replaced = last.generation, last.replaced
	if reflect.DeepEqual(next, last) {
		return
	}
	next.generation++
	next.replaced = make(chan struct{})
	h.recent = append(h.recent[max(len(h.recent)+1-keptFacts, 0):len(h.recent):len(h.recent)], next)
	close(last.replaced)
}

func (h *history) latest() *facts {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.recent[len(h.recent)-1]
}

// at returns nil for facts that are too old.
func (h *history) at(generation uint64) *facts {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, f := range h.recent {
		if f.generation == generation {
			return f
		}
	}
	return nil
}

// loaded is latest, but waits for the pods and the Services just after the start.
func (h *history) loaded(ctx context.Context) *facts {
	ctx, cancel := context.WithDeadline(ctx, h.started.Add(pods.LoadWait))
	defer cancel()
	f := h.latest()
	for ; !f.loaded && ctx.Err() == nil; f = h.latest() {
		select {
		case <-f.replaced:
		case <-ctx.Done():
		}
	}
	return f
}
