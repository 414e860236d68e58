package core

import (
	"maps"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// changesInAnOutage are what may happen to the selected ConfigMaps a to e while a node is away.
var changesInAnOutage = map[string]func(*site.Site){
	"one deletion": func(s *site.Site) { s.Delete(s.Path("configmaps/b")) },
	"one update":   func(s *site.Site) { s.SetValue("b", "second") },
	"several deletions": func(s *site.Site) {
		s.Delete(s.Path("configmaps/d"))
		s.Delete(s.Path("configmaps/a"))
		s.Patch(s.Path("configmaps/c"), `{"metadata":{"labels":null}}`)
	},
	"deletions before changes": func(s *site.Site) {
		s.Delete(s.Path("configmaps/a"))
		s.Delete(s.Path("configmaps/e"))
		s.SetValue("d", "second")
		s.ConfigMap("f", `"in":"yes"`)
	},
	"deletions after changes": func(s *site.Site) {
		s.SetValue("d", "second")
		s.SetValue("b", "second")
		s.Delete(s.Path("configmaps/a"))
		s.Delete(s.Path("configmaps/e"))
	},
	"a name used again": func(s *site.Site) {
		s.Delete(s.Path("configmaps/b"))
		s.ConfigMap("b", `"in":"yes"`)
		s.SetValue("a", "second")
	},
}

func TestWatchResumesAfterACatchUpWithNothingTwiceAndNothingSkipped(t *testing.T) {
	t.Parallel()
	for name, change := range changesInAnOutage {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			cloud := newCloud(s)
			o := newOutage(s, s.Edge(cloud, "edge"))
			change(s)
			// The resource's version moves on, past the last change that the watchers see.
			s.ConfigMap("unselected")
			// Without its history, the cloud can only send the difference.
			s.Crash(cloud.Process)
			o.end()
			s.Until("the bookmark behind the difference", func() bool {
				events := o.marked.All()
				return events[len(events)-1].Type == "BOOKMARK"
			})
			o.expectToResumeAlways()
		})
	}
}

func TestWatchResumesAfterAReplayWithNothingTwiceAndNothingSkipped(t *testing.T) {
	s, edge := newRelay(t)
	o := newOutage(s, edge)
	changesInAnOutage["deletions after changes"](s)
	s.ConfigMap("unselected")
	o.end()
	o.expectToResumeAlways()
}

// state is the version of each object that a client knows.
type state map[string]uint64

func stateOf(list api.Answer) state {
	known := state{}
	for _, item := range list.Get("items").Array() {
		known[item.Get("metadata.name").Str] = api.VersionOf(item)
	}
	return known
}

func (known state) after(events []api.Event) state {
	next := maps.Clone(known)
	for _, e := range events {
		switch e.Type {
		case "ADDED", "MODIFIED":
			next[e.Name] = e.Version
		case "DELETED":
			delete(next, e.Name)
		}
	}
	return next
}

// outage is a node that is away for a while, with a watcher that takes bookmarks and one that does not.
type outage struct {
	s             *site.Site
	edge          *relay.Edge
	uri           string
	plain, marked *api.Watch
	before, after state
	// batches has what each watcher got for the outage, by its URI.
	batches map[string][]api.Event
}

const withBookmarks = "&allowWatchBookmarks=true"

func newOutage(s *site.Site, edge *relay.Edge) *outage {
	s.T.Helper()
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		s.ConfigMap(name, `"in":"yes"`)
	}
	o := &outage{s: s, edge: edge, uri: s.Path("configmaps?labelSelector=in")}
	o.before = stateOf(s.AwaitSame(edge.API, o.uri))
	o.plain = follow(s, edge.API, o.uri)
	o.marked = follow(s, edge.API, o.uri+withBookmarks)
	s.Cut(edge)
	return o
}

// end waits until both watchers have caught up.
func (o *outage) end() {
	s := o.s
	s.T.Helper()
	o.after = stateOf(s.Get(s.Cluster, o.uri))
	s.Mend(o.edge)
	for _, w := range []*api.Watch{o.plain, o.marked} {
		s.Eventually("the catch-up", func() error {
			return site.Expect(maps.Equal(o.before.after(w.All()), o.after), "the events are %v", w.All())
		})
	}
}

func (o *outage) expectToResumeAlways() {
	s := o.s
	s.T.Helper()
	o.batches = map[string][]api.Event{o.uri: o.plain.All(), o.uri + withBookmarks: o.marked.All()}
	o.expectToResume("online")
	s.Cut(o.edge)
	o.expectToResume("offline")
	s.Crash(o.edge.Process)
	o.expectToResume("after a crash")
	if s.T.Failed() {
		return
	}
	var resumed []*api.Watch
	for uri, batch := range o.batches {
		resumed = append(resumed, s.Watch(o.edge.API, api.Query(uri, "resourceVersion=%d", batch[len(batch)-1].Version)))
	}
	s.Mend(o.edge)
	s.ConfigMap("next", `"in":"yes"`)
	for _, w := range resumed {
		s.ExpectEvents(w, "ADDED next")
	}
}

// expectToResume resumes from each event of each batch, as clients that got so far would.
func (o *outage) expectToResume(when string) {
	o.s.T.Helper()
	resumed := map[string][]*api.Watch{}
	for uri, batch := range o.batches {
		for _, e := range batch {
			resumed[uri] = append(resumed[uri], o.s.Watch(o.edge.API, api.Query(uri, "timeoutSeconds=1&resourceVersion=%d", e.Version)))
		}
	}
	for uri, batch := range o.batches {
		for i, w := range resumed[uri] {
			o.s.Until("the watch to end", w.Ended)
			got, rest := batch[:i+1], w.Changes()
			if len(got) == len(batch) && len(rest) > 0 {
				o.s.T.Errorf("%s, a client that got all of %v resumes with %v", when, batch, rest)
			}
			if !expired(rest) && !maps.Equal(o.before.after(got).after(rest), o.after) {
				o.s.T.Errorf("%s, a client that got %v of %v resumes with %v", when, got, batch, rest)
			}
		}
	}
}

func expired(events []api.Event) bool {
	return len(events) == 1 && events[0].Type == "ERROR" && events[0].Get("code").Int() == http.StatusGone
}
