// Package clients plays the programs on a node: they get, list, page, watch and write
// one collection, and record what they see for the checkers in package promise.
package clients

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/promise"
)

// mostWriters is more than any run has.
const mostWriters = 64

// Node is an edge as its clients reach it.
type Node struct {
	Name       string
	API, Admin api.Client
	Settings   promise.Settings
	// LinkBytes counts what has crossed its link.
	LinkBytes func() int64
}

// SettingsOf returns what the checkers need to know of an edge's flags.
func SettingsOf(c edge.Config) promise.Settings {
	return promise.Settings{
		ViewIdleTime: c.ViewIdleTime, ResyncPeriod: c.ResyncPeriod, ConsistentReads: c.ConsistentReads,
		DiskBudget: c.DiskBudget, MemoryBudget: c.MemoryBudget, RefreshBudget: c.RefreshBudget,
	}
}

// Collection is what a run reads and writes.
type Collection struct {
	Path string
	// Kind is empty for ConfigMaps, or else Event.
	Kind string
	// Objects is how many names the workload uses, and Padding the most noise in one object.
	Objects, Padding int
}

// Recorder is the history of a run that is going on.
type Recorder struct {
	// Fixed.
	cluster    api.Client
	collection Collection
	began      time.Time
	// writing is held in part for each write, and whole by whoever needs the writers
	// still. Virtual time would stand still for a goroutine that waits on a mutex.
	writing *semaphore.Weighted

	mu       sync.Mutex
	last     time.Duration
	history  promise.History
	nodes    []*Node
	watchers map[*watcher]struct{}
	// expired has the names that were deleted together, by version.
	expired map[uint64][]string
}

// NewRecorder starts the clock. The collection must be empty.
func NewRecorder(cluster api.Client, collection Collection) *Recorder {
	return &Recorder{
		cluster: cluster, collection: collection, began: time.Now(), writing: semaphore.NewWeighted(mostWriters),
		history: promise.History{Nodes: map[string]promise.Settings{}}, watchers: map[*watcher]struct{}{}, expired: map[uint64][]string{},
	}
}

// Add makes a node one of those that calms wait for.
func (r *Recorder) Add(n *Node) {
	r.Record(func(h *promise.History, _ time.Duration) {
		h.Nodes[n.Name] = n.Settings
		r.nodes = append(r.nodes, n)
	})
}

// Record lets add change the history, at a time that is later than all before.
func (r *Recorder) Record(add func(h *promise.History, now time.Duration)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.last = max(time.Since(r.began), r.last+1)
	add(&r.history, r.last)
}

// Now returns a time that is later than all before.
func (r *Recorder) Now() (at time.Duration) {
	r.Record(func(_ *promise.History, now time.Duration) { at = now })
	return at
}

// Fault records the time that inject takes as a fault.
func (r *Recorder) Fault(name, node string, effect promise.Effect, inject func()) {
	start := r.Now()
	inject()
	r.Record(func(h *promise.History, now time.Duration) {
		h.Faults = append(h.Faults, promise.Fault{Name: name, Node: node, Effect: effect, Span: promise.Span{Start: start, End: now}})
	})
}

// History is for when all clients have stopped.
func (r *Recorder) History() *promise.History { return &r.history }

// Rest waits, and says whether ctx is still alive.
func Rest(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// around returns a time with a mean, so that actions come both in bursts and after lulls.
func around(random *rand.Rand, mean time.Duration) time.Duration {
	return time.Duration(min(random.ExpFloat64(), 4)*float64(mean)) + time.Millisecond
}

// fork returns a source for another goroutine.
func fork(random *rand.Rand) *rand.Rand {
	return rand.New(rand.NewPCG(random.Uint64(), random.Uint64()))
}

func pick[T any](random *rand.Rand, from ...T) T { return from[random.IntN(len(from))] }
