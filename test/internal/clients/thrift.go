package clients

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
	"github.com/metarelay/metarelay/test/internal/workload"
)

// The bulk is several times what a read may waste, and does not compress.
const bulkObjects, bulkBytes, bulkChanges = 50, 20_000, 200

// bill records what a node's link carries while do runs.
func (r *Recorder) bill(n *Node, do func()) {
	start, before := r.Now(), n.LinkBytes()
	do()
	bytes := n.LinkBytes() - before
	r.Record(func(h *promise.History, now time.Duration) {
		h.Bills = append(h.Bills, promise.Bill{Node: n.Name, Span: promise.Span{Start: start, End: now}, Bytes: bytes})
	})
}

// TemptToWaste makes the collection large, has a node with a narrow watcher glance at all of it in each
// way, and then changes what nobody there reads. It bills each step. The other clients must have stopped.
func (r *Recorder) TemptToWaste(ctx context.Context, n *Node, random *rand.Rand) error {
	change := func(count int) error {
		for i := range count {
			if err := r.put(ctx, fmt.Sprint("bulk-", i%bulkObjects), "bulk", workload.Noise(random, bulkBytes)).Err(); err != nil {
				return err
			}
			Rest(ctx, 20*time.Millisecond)
		}
		return nil
	}
	err := change(bulkObjects)
	if err != nil {
		return err
	}
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	narrow := &watcher{query: promise.Query{Node: n.Name, Scope: web}, bookmarks: true, restless: true}
	r.startWatcher(ctx, &watching, n, narrow, time.Millisecond, random)
	await(ctx, r.caughtUp(ctx))
	for _, q := range []promise.Query{{Form: promise.Table}, {Limit: 1}, {Form: promise.Metadata}, {}} {
		q.Node = n.Name
		r.bill(n, func() {
			r.read(ctx, n, q, 1)
			// A view may open after the answer. Meanwhile the watcher renews, and must not settle on the wide view.
			Rest(ctx, 2*shortestQuiet)
		})
	}
	r.bill(n, func() { err = change(bulkChanges) })
	return err
}
