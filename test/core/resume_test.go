package core

import (
	"maps"
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// outages are what may happen to the selected ConfigMaps a to e while a node is away.
var outages = map[string]func(*site.Site){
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
	for name, change := range outages {
		t.Run(name, func(t *testing.T) {
			s := newSite(t)
			cloud := newCloud(s)
			c := catchUp(s, s.Edge(cloud, "edge"), func() {
				change(s)
				// Without its history, the cloud can only send the difference.
				s.Crash(cloud.Process)
			})
			c.expectToResumeAlways()
		})
	}
}

func TestWatchResumesAfterAReplayWithNothingTwiceAndNothingSkipped(t *testing.T) {
	s, edge := newRelay(t)
	catchUp(s, edge, func() { outages["deletions after changes"](s) }).expectToResumeAlways()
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

// caughtUp is a node after an outage, with what its watchers got.
type caughtUp struct {
	s             *site.Site
	edge          *relay.Edge
	before, after state
	// batches has the events of a watch with bookmarks and of one without, by URI.
	batches map[string][]api.Event
}

func catchUp(s *site.Site, edge *relay.Edge, duringOutage func()) *caughtUp {
	s.T.Helper()
	for _, name := range []string{"a", "b", "c", "d", "e"} {
		s.ConfigMap(name, `"in":"yes"`)
	}
	plain := s.Path("configmaps?labelSelector=in")
	marked := plain + "&allowWatchBookmarks=true"
	c := &caughtUp{s: s, edge: edge, before: stateOf(s.AwaitSame(edge.API, plain))}
	plainWatch := follow(s, edge.API, plain)
	markedWatch := follow(s, edge.API, marked)
	s.Cut(edge)
	duringOutage()
	// The resource's version moves on past the last change that the watchers see.
	s.ConfigMap("unselected")
	c.after = stateOf(s.Get(s.Cluster, plain))
	s.Mend(edge)
	c.batches = map[string][]api.Event{plain: c.awaitBatch(plainWatch), marked: c.awaitBatch(markedWatch)}
	return c
}

// awaitBatch takes the bookmark behind the changes too, which is sent with them.
func (c *caughtUp) awaitBatch(w *api.Watch) []api.Event {
	c.s.T.Helper()
	c.s.Eventually("the catch-up", func() error {
		return site.Expect(maps.Equal(c.before.after(w.All()), c.after), "the events are %v", w.All())
	})
	c.s.AwaitMetric(c.edge.Admin, 0, "metarelay_edge_views", "stale")
	w.Stop()
	return w.All()
}

func (c *caughtUp) expectToResumeAlways() {
	s := c.s
	s.T.Helper()
	c.expectToResume("online")
	s.Cut(c.edge)
	c.expectToResume("offline")
	s.Crash(c.edge.Process)
	c.expectToResume("after a crash")
	if s.T.Failed() {
		return
	}
	var resumed []*api.Watch
	for uri, batch := range c.batches {
		resumed = append(resumed, s.Watch(c.edge.API, api.Query(uri, "resourceVersion=%d", batch[len(batch)-1].Version)))
	}
	s.Mend(c.edge)
	s.ConfigMap("next", `"in":"yes"`)
	for _, w := range resumed {
		s.ExpectEvents(w, "ADDED next")
	}
}

// expectToResume resumes from each event of each batch, as clients that got so far would.
func (c *caughtUp) expectToResume(when string) {
	c.s.T.Helper()
	resumed := map[string][]*api.Watch{}
	for uri, batch := range c.batches {
		for _, e := range batch {
			resumed[uri] = append(resumed[uri], c.s.Watch(c.edge.API, api.Query(uri, "timeoutSeconds=1&resourceVersion=%d", e.Version)))
		}
	}
	for uri, batch := range c.batches {
		for i, w := range resumed[uri] {
			c.s.Until("the watch to end", w.Ended)
			got, rest := batch[:i+1], w.Changes()
			if len(got) == len(batch) && len(rest) > 0 {
				c.s.T.Errorf("%s, a client that got all of %v resumes with %v", when, batch, rest)
			}
			if !expired(rest) && !maps.Equal(c.before.after(got).after(rest), c.after) {
				c.s.T.Errorf("%s, a client that got %v of %v resumes with %v", when, got, batch, rest)
			}
		}
	}
}

func expired(events []api.Event) bool {
	return len(events) == 1 && events[0].Type == "ERROR" && events[0].Get("code").Int() == http.StatusGone
}
