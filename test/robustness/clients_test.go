package robustness

import (
	"bufio"
	"context"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
)

// recorder is the history of a run that is going on.
type recorder struct {
	collection string
	clock      atomic.Int64

	mu      sync.Mutex
	history History
	// open are the watches that are connected, with the state that each has built.
	open map[*Watch]State
}

func (r *recorder) tick() int64 { return r.clock.Add(1) }

func (r *recorder) locked(do func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	do()
}

func (r *recorder) uri(q Query) string {
	return r.collection + "?labelSelector=" + url.QueryEscape(q.Labels)
}

func stateOf(list api.Answer) State {
	state := State{}
	for _, item := range list.Get("items").Array() {
		state[item.Get("metadata.name").Str] = `{"kind":"ConfigMap","apiVersion":"v1",` + item.Raw[1:]
	}
	return state
}

func rest(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// node is an edge, and a count that is odd while a fault has it dead.
type node struct {
	*relay.Edge
	deaths atomic.Int64
}

// read lists again and again.
func (r *recorder) read(ctx context.Context, n *node, q Query, pause time.Duration) {
	for rest(ctx, pause) {
		start := r.tick()
		answer := n.API.Get(ctx, r.uri(q))
		read := Read{q, Span{start, r.tick()}, answer.Code, answer.Version(), stateOf(answer)}
		r.locked(func() { r.history.Reads = append(r.history.Reads, read) })
	}
}

// watch behaves as an informer: it lists, watches, and resumes from its last event.
func (r *recorder) watch(ctx context.Context, n *node, q Query) {
	var state State
	var from uint64
	for rest(ctx, 20*time.Millisecond) {
		if from == 0 {
			list := n.API.Get(ctx, r.uri(q))
			if !list.OK() {
				continue
			}
			state, from = stateOf(list), list.Version()
		}
		w, deaths := &Watch{Query: q, From: from}, n.deaths.Load()
		if !r.connect(ctx, n.API, w, state) {
			continue
		}
		// A watch that never began may be answered 410. One that was open may not be ended.
		refused := len(w.Events) == 1 && w.Events[0].Type == "ERROR"
		killed := deaths%2 == 1 || n.deaths.Load() != deaths
		w.Closed = ctx.Err() == nil && !killed && !refused
		r.locked(func() { r.history.Watches = append(r.history.Watches, *w) })
		// An informer takes the last event's version even from the middle of a batch, and must then
		// get 410. The oracle knows no such states, so that resume is left to the end-to-end tests.
		if from = 0; !refused && len(w.Events) > 0 && w.Events[len(w.Events)-1].Type != "ERROR" {
			if last := w.Events[len(w.Events)-1].Version; r.wasStateAt(q, last, state) {
				from = last
			}
		} else if len(w.Events) == 0 {
			from = w.From
		}
	}
}

func (r *recorder) wasStateAt(q Query, version uint64, state State) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Equal(newOracle(&r.history).state(q, version), state)
}

// connect records one connection of a watch until it ends, and says whether it began.
func (r *recorder) connect(ctx context.Context, c api.Client, w *Watch, state State) bool {
	response, err := c.Open(ctx, http.MethodGet, api.Query(r.uri(w.Query), "watch=true&allowWatchBookmarks=true&timeoutSeconds=1000000&resourceVersion=%d", w.From), "")
	if err != nil {
		return false
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return false
	}
	r.locked(func() { w.Start, r.open[w] = r.tick(), state })
	defer r.locked(func() { delete(r.open, w) })
	for lines := bufio.NewReader(response.Body); ; {
		line, err := lines.ReadBytes('\n')
		if err != nil {
			return true
		}
		e := api.ParseEvent(line)
		r.locked(func() {
			if w.Events, w.Ticks = append(w.Events, e), append(w.Ticks, r.tick()); isChange(e) {
				state.apply(e)
			}
		})
	}
}

// learn reads the truth from the apiserver, up to an event that exists.
func (r *recorder) learn(ctx context.Context, c api.Client, from, upTo uint64) (uint64, error) {
	w, err := c.Watch(ctx, api.Query(r.collection, "resourceVersion=%d", from))
	if err != nil {
		return from, err
	}
	defer w.Stop()
	for events := w.Changes(); ; events = w.Changes() {
		if i := slices.IndexFunc(events, func(e api.Event) bool { return e.Version >= upTo || e.Type == "ERROR" }); i >= 0 {
			if events[i].Type == "ERROR" {
				return from, api.Answer{Body: []byte(strings.TrimSpace(events[i].Object))}.Err()
			}
			r.locked(func() { r.history.Truth = append(r.history.Truth, events[:i+1]...) })
			return events[i].Version, nil
		}
		if w.Ended() || !rest(ctx, 5*time.Millisecond) {
			return from, context.Canceled
		}
	}
}
