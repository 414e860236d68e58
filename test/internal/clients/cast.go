package clients

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// Cast says which clients a node has.
type Cast struct {
	// Wide has one watcher follow the whole collection. Otherwise all are narrow, beside an occasional wide list.
	Wide bool
	// ReadPause is the mean time between reads. WritePause is that between writes through the node, and 0 for none.
	ReadPause, WritePause time.Duration
}

// web has the marker, and about a third of the workload.
var web = promise.Scope{Labels: "tier=web"}

// narrowScopes are those that the workload moves objects into and out of.
func (c Collection) narrowScopes() []promise.Scope {
	scopes := []promise.Scope{
		{Labels: "tier in (web,db),!canary"}, {Labels: "canary"}, {Labels: "tier=db"},
		{Fields: "metadata.name=object-1"}, {Labels: "tier!=db", Fields: "metadata.name!=object-2"},
	}
	if c.Kind != "" {
		scopes = append(scopes, promise.Scope{Fields: "type=Warning"})
	}
	return scopes
}

// StartClients runs a node's clients in a group, until ctx ends.
func (r *Recorder) StartClients(ctx context.Context, group *sync.WaitGroup, n *Node, cast Cast, random *rand.Rand) {
	query := func(scope promise.Scope, form promise.Form) promise.Query {
		return promise.Query{Node: n.Name, Scope: scope, Form: form}
	}
	narrow := func() promise.Scope { return pick(random, r.collection.narrowScopes()...) }
	get := func(i int) promise.Query { return promise.Get(n.Name, fmt.Sprint("object-", i)) }
	paged := func(scope promise.Scope) promise.Query {
		return promise.Query{Node: n.Name, Scope: scope, Limit: 1 + r.collection.Objects/4}
	}
	main, all := web, promise.Scope{}
	if cast.Wide {
		main = all
	}
	watchers := []*watcher{
		{query: promise.Query{Node: n.Name, Scope: main, Streamed: random.IntN(2) == 0}, bookmarks: true},
		{query: query(pick(random, main, narrow()), promise.Full), restless: true},
		{query: query(narrow(), pick(random, promise.Full, promise.Metadata)), restless: true, bookmarks: random.IntN(2) == 0},
	}
	often := []promise.Query{
		query(main, promise.Full), query(main, promise.Metadata), paged(main), watchers[1].query, watchers[2].query, get(1), get(2),
	}
	// These views are dormant most of the time. No object ever has the last name.
	seldom := []promise.Query{
		query(all, promise.Full), query(promise.Scope{Labels: "tier=cache"}, promise.Full), query(pick(random, all, narrow()), promise.Metadata),
		query(pick(random, all, narrow()), promise.Table), paged(pick(random, all, narrow())), query(promise.Scope{Fields: "metadata.name!=object-2"}, promise.Full),
		get(0), get(3), get(r.collection.Objects),
	}
	for _, w := range watchers {
		r.startWatcher(ctx, group, n, w, 2*cast.ReadPause, random)
	}
	forOften, forSeldom, forWrites := fork(random), fork(random), fork(random)
	group.Go(func() { r.readAgainAndAgain(ctx, n, often, cast.ReadPause, forOften) })
	group.Go(func() { r.readAgainAndAgain(ctx, n, seldom, 4*cast.ReadPause, forSeldom) })
	if cast.WritePause > 0 {
		group.Go(func() { r.writeAgainAndAgain(ctx, n, slices.Concat(often, seldom), cast.WritePause, forWrites) })
	}
}

// StartBystander runs the one watcher of a node that no fault is aimed at.
func (r *Recorder) StartBystander(ctx context.Context, group *sync.WaitGroup, n *Node, random *rand.Rand) {
	r.startWatcher(ctx, group, n, &watcher{query: promise.Query{Node: n.Name, Scope: web}, bookmarks: true}, 100*time.Millisecond, random)
}

func (r *Recorder) startWatcher(ctx context.Context, group *sync.WaitGroup, n *Node, w *watcher, pause time.Duration, random *rand.Rand) {
	w.recorder, w.node, w.pause, w.random = r, n, pause, fork(random)
	r.Record(func(*promise.History, time.Duration) { r.watchers[w] = struct{}{} })
	group.Go(func() {
		w.run(ctx)
		r.Record(func(*promise.History, time.Duration) { delete(r.watchers, w) })
	})
}
