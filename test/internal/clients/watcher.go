package clients

import (
	"context"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// shortestQuiet is longer than the silence from which the checkers know that a catch-up has ended.
const shortestQuiet = 1200 * time.Millisecond

// watcher behaves as an informer: it lists, watches, and resumes from its last event, whatever that was.
type watcher struct {
	// Fixed.
	recorder  *Recorder
	node      *Node
	query     promise.Query
	bookmarks bool
	// restless makes it hang up: in the middle of a catch-up, and when all is quiet.
	restless bool
	pause    time.Duration

	// Owned by run.
	random  *rand.Rand
	session *promise.Session

	// Under the recorder's mutex. state is nil while the watcher has to list.
	state   promise.State
	version uint64
}

func (w *watcher) run(ctx context.Context) {
	r := w.recorder
	for pause := time.Millisecond; Rest(ctx, pause); {
		var worked bool
		switch {
		case w.state != nil:
			worked = w.resume(ctx)
		case w.query.Streamed:
			worked = w.listAndWatch(ctx)
		default:
			worked = w.begin(r.read(ctx, w.node, w.query, allPages))
		}
		// Now and then it stays away long enough for its view to move on or to sleep.
		pause = time.Millisecond
		if !worked || w.restless && w.random.IntN(6) == 0 {
			pause = around(w.random, w.pause)
		}
	}
}

// begin starts a session if the list succeeded.
func (w *watcher) begin(list promise.Read) bool {
	if !list.Answered() {
		return false
	}
	w.session = &promise.Session{List: list, Bookmarks: w.bookmarks}
	w.recorder.Record(func(h *promise.History, _ time.Duration) {
		h.Sessions = append(h.Sessions, w.session)
		w.state, w.version = maps.Clone(list.Objects), list.Version
	})
	return true
}

func (w *watcher) resume(ctx context.Context) bool {
	values := parameters(w.query)
	values.Set("resourceVersion", strconv.FormatUint(w.version, 10))
	values.Set("allowWatchBookmarks", strconv.FormatBool(w.bookmarks))
	start := w.recorder.Now()
	s := openStream(ctx, w.node.API, w.recorder.collection.Path, values, w.query.Form)
	defer s.hangUp()
	return w.follow(s, start)
}

// listAndWatch is a streaming list. What comes before its first bookmark counts as a read.
func (w *watcher) listAndWatch(ctx context.Context) bool {
	values := parameters(w.query)
	values.Set("sendInitialEvents", "true")
	values.Set("resourceVersionMatch", "NotOlderThan")
	values.Set("allowWatchBookmarks", "true")
	list := promise.Read{Query: w.query, Objects: promise.State{}, Span: promise.Span{Start: w.recorder.Now()}}
	s := openStream(ctx, w.node.API, w.recorder.collection.Path, values, w.query.Form)
	defer s.hangUp()
	for open := count(&list, s.Answer); open; {
		e, came := s.next()
		list.Bytes += e.Bytes
		list.Objects.Apply(e)
		list.Version = e.Version
		if !came || e.Type == watch.Error {
			list.Code, list.Problem = e.Code, "the stream ended "+e.Problem
		}
		open = came && e.IsChange()
	}
	list = w.recorder.recordRead(list)
	return w.begin(list) && w.follow(s, list.End)
}

// follow records one connection until it ends, and says whether the client ended it.
func (w *watcher) follow(s *stream, start time.Duration) bool {
	record := &promise.Watch{Span: promise.Span{Start: start}, From: w.version, Code: s.Code, Forwarded: forwarded(s.Header)}
	quiet := 1000 * time.Hour
	if w.restless {
		quiet = shortestQuiet + around(w.random, w.pause)
	}
	bored := time.AfterFunc(quiet, s.hangUp)
	defer bored.Stop()
	failed := s.Code == http.StatusGone
	for e, came := s.next(); came; e, came = s.next() {
		bored.Reset(quiet)
		w.take(record, e)
		failed = e.Type == watch.Error
		if failed {
			break
		}
		if w.restless && s.more() && w.random.IntN(4) == 0 {
			s.hangUp()
			break
		}
	}
	w.recorder.Record(func(_ *promise.History, now time.Duration) {
		record.End, record.Left = now, s.ctx.Err() != nil && !failed
		w.session.Watches = append(w.session.Watches, record)
		if failed || w.mayHaveSplitAVersion(record) {
			w.state = nil
		}
	})
	return record.Left
}

func (w *watcher) take(record *promise.Watch, e promise.Event) {
	w.recorder.Record(func(_ *promise.History, now time.Duration) {
		e.At = now
		record.Events = append(record.Events, e)
		w.state.Apply(e)
		w.version = max(w.version, e.Version)
	})
}

// mayHaveSplitAVersion says whether the last event was one of several Events that expired together, and the
// others have not come. Resuming there loses them at the apiserver too, so the client lists again.
func (w *watcher) mayHaveSplitAVersion(record *promise.Watch) bool {
	if len(record.Events) == 0 || record.Events[len(record.Events)-1].Type != watch.Deleted {
		return false
	}
	return slices.ContainsFunc(w.recorder.expired[w.version], func(name string) bool {
		held, has := w.state[name]
		return has && held.Version < w.version
	})
}
