package catalog

import (
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/mirror"
)

// A view waits for its turn about as long as all its own objects would take on a slow link. So a small view is not held up by a large one.
const (
	leastPatience, mostPatience = time.Second, 30 * time.Second
	slowBytesPerSecond          = 16 << 10
)

// turns has overlapping views catch up by difference one after another. A view has one turn at a time.
type turns struct {
	mu   sync.Mutex
	open map[*turn]*view
}

type turn struct {
	// waitsFor counts the open turns that have this one among their followers.
	waitsFor  int
	followers []*turn
	come      func()
}

func newTurns() *turns { return &turns{open: map[*turn]*view{}} }

func patienceOf(v *view) time.Duration {
	return min(leastPatience+time.Duration(v.record().Bytes/slowBytesPerSecond)*time.Second, mostPatience)
}

func (all *turns) take(v *view) mirror.Turn {
	come := make(chan struct{})
	t := &turn{come: sync.OnceFunc(func() { close(come) })}
	all.mu.Lock()
	defer all.mu.Unlock()
	for earlier, other := range all.open {
		if other.metadata == v.metadata && other.scope.Overlaps(v.scope) {
			earlier.followers = append(earlier.followers, t)
			t.waitsFor++
		}
	}
	all.open[t] = v
	if t.waitsFor == 0 {
		t.come()
	}
	patience := time.AfterFunc(patienceOf(v), t.come)
	return mirror.Turn{Come: come, End: func() {
		patience.Stop()
		all.end(t)
	}}
}

func (all *turns) end(t *turn) {
	all.mu.Lock()
	defer all.mu.Unlock()
	delete(all.open, t)
	for _, follower := range t.followers {
		follower.waitsFor--
		if follower.waitsFor == 0 {
			follower.come()
		}
	}
}
