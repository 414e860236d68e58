package discovery

import (
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// The apiserver publishes a write a moment after it has answered: as a rule within publishTime.
	publishTime = time.Second
	// Reads wait for that until holdTime after the write, and are checked with the cluster until checkTime.
	// The latter covers the five seconds for which a cluster with several apiservers holds a new CRD back.
	holdTime, checkTime = 5 * time.Second, 10 * time.Second
	// Beyond maxWrites, they are taken for one that may have changed anything.
	maxWrites = 256
)

type write struct {
	Change
	at time.Time
}

func (w write) concerns(path string) bool {
	below, isBelow := strings.CutPrefix(path, "/apis/")
	group, _, _ := strings.Cut(below, "/")
	return time.Since(w.at) < checkTime && (path == "/apis" || isBelow && (w.group == "" || w.group == group))
}

// writes are those through this node that the copy may not show yet.
type writes struct {
	mu      sync.Mutex
	pending []write
}

func (ws *writes) add(change Change) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.pending = slices.DeleteFunc(ws.pending, func(w write) bool { return time.Since(w.at) >= checkTime || change.supersedes(w.Change) })
	if len(ws.pending) >= maxWrites {
		ws.pending = []write{{at: time.Now()}}
	}
	ws.pending = append(ws.pending, write{change, time.Now()})
}

// concern says whether one of them may change a path.
func (ws *writes) concern(path string) bool {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return slices.ContainsFunc(ws.pending, func(w write) bool { return w.concerns(path) })
}

// awaited says whether a read of a path should wait for more than the documents show.
func (ws *writes) awaited(path string, all *documents) bool {
	ws.mu.Lock()
	pending := slices.Clone(ws.pending)
	ws.mu.Unlock()
	return slices.ContainsFunc(pending, func(w write) bool { return w.concerns(path) && time.Since(w.at) < holdTime && !w.shownIn(all) })
}

// retire forgets those that a refresh has shown. A CRD's versions are not all that a write can change, so an early refresh does not count.
func (ws *writes) retire(began time.Time, all *documents) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.pending = slices.DeleteFunc(ws.pending, func(w write) bool {
		return w.effect == servesResource && began.Sub(w.at) >= publishTime && w.shownIn(all)
	})
}
