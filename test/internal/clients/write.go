package clients

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/promise"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// marker is an object in the scope tier=web that only Mark changes.
const marker = "marker"

// Write changes the collection at the apiserver, again and again.
func (r *Recorder) Write(ctx context.Context, pause time.Duration, random *rand.Rand) {
	r.writeAgainAndAgain(ctx, &Node{API: r.cluster}, nil, pause, random)
}

// writeAgainAndAgain follows each acknowledged write with one of some reads at once.
func (r *Recorder) writeAgainAndAgain(ctx context.Context, n *Node, reads []promise.Query, pause time.Duration, random *rand.Rand) {
	c := r.collection
	load := &workload.Workload{Client: n.API, Collection: c.Path, Kind: c.Kind, Objects: c.Objects, Padding: c.Padding, Random: random}
	for Rest(ctx, around(random, pause)) && r.writing.Acquire(ctx, 1) == nil {
		w := r.write(ctx, n.Name, load)
		// Other writers create and delete the same names.
		for tries := 0; tries < 2 && (w.Code == http.StatusConflict || w.Code == http.StatusNotFound); tries++ {
			w = r.write(ctx, n.Name, load)
		}
		r.writing.Release(1)
		if !w.Acknowledged() || len(reads) == 0 {
			continue
		}
		q := pick(random, reads...)
		if get := promise.Get(n.Name, w.Name); slices.Contains(reads, get) {
			q = get
		}
		r.read(ctx, n, q, allPages)
	}
}

func (r *Recorder) write(ctx context.Context, node string, load *workload.Workload) promise.Write {
	start := r.Now()
	return r.recordWrite(node, start, load.Step(ctx))
}

func (r *Recorder) recordWrite(node string, start time.Duration, change workload.Change) promise.Write {
	w := promise.Write{Node: node, Method: change.Method, Name: change.Name, Code: change.Code, Version: change.Version(), UID: change.Get("details.uid").Str}
	r.Record(func(h *promise.History, now time.Duration) {
		w.Span = promise.Span{Start: start, End: now}
		h.Writes = append(h.Writes, w)
	})
	return w
}

// Expire has expire delete several objects at one version, which it returns with their names.
func (r *Recorder) Expire(ctx context.Context, expire func() (uint64, []string)) {
	if r.writing.Acquire(ctx, 1) != nil {
		return
	}
	defer r.writing.Release(1)
	// Under the mutex, no watcher can hear of it before it is noted.
	r.Record(func(*promise.History, time.Duration) {
		version, names := expire()
		r.expired[version] = names
	})
}

// HoldWriters runs do while no write of the workload is under way.
func (r *Recorder) HoldWriters(do func()) {
	_ = r.writing.Acquire(context.Background(), mostWriters) // that context never ends
	defer r.writing.Release(mostWriters)
	do()
}

// Mark makes a change that a watcher on every node sees, and returns its version.
func (r *Recorder) Mark(ctx context.Context) (uint64, error) {
	answer := r.put(ctx, marker, "web", fmt.Sprint(r.Now()))
	return answer.Version(), answer.Err()
}

// put changes an object's text at the apiserver, or creates the object.
func (r *Recorder) put(ctx context.Context, name, tier, text string) api.Answer {
	content := fmt.Sprintf(`"data":{"text":%q}`, text)
	if r.collection.Kind != "" {
		content = fmt.Sprintf(`"message":%q`, text)
	}
	start, change := r.Now(), workload.Change{Method: http.MethodPatch, Name: name}
	change.Answer = r.cluster.Do(ctx, change.Method, r.collection.Path+"/"+name, "{"+content+"}")
	if change.Code == http.StatusNotFound {
		change.Method = http.MethodPost
		change.Answer = r.cluster.Do(ctx, change.Method, r.collection.Path, fmt.Sprintf(`{"metadata":{"name":%q,"labels":{"tier":%q}},%s}`, name, tier, content))
	}
	r.recordWrite("", start, change)
	return change.Answer
}
