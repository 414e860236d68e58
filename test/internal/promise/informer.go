package promise

import (
	"maps"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

const (
	// restTime is a silence after which a client has all of a catch-up, since a node sends one at once.
	restTime = time.Second
	// promptTime is a gap between two watches in which no view sleeps.
	promptTime = 100 * time.Millisecond
)

// informer replays a session, and knows at each point what its client has.
type informer struct {
	*oracle
	*Session
	timeline *timeline

	state State
	// version is that of the last event, and lastHeard the end of the last request.
	version   uint64
	lastHeard time.Duration
	// deleted has the last deletion of each name.
	deleted State
	// unsure are the names that the client, when it resumed, did not have as the cluster had them at that version.
	unsure map[string]bool
	// whole says that the client did not stop in the middle of a catch-up.
	whole bool
	// onView says that the client is known to be served by a view, and not by the apiserver.
	onView bool
	// versionOfView says that a view is known to have given the client its version.
	versionOfView bool
}

func (o *oracle) informer(s *Session) *informer {
	return &informer{
		oracle: o, Session: s, timeline: o.timeline(s.List.Query),
		state: maps.Clone(s.List.Objects), version: s.List.Version, lastHeard: s.List.End,
		deleted: State{}, unsure: map[string]bool{}, whole: true, onView: !s.List.Forwarded && !o.tight(s.List.Node),
		versionOfView: !s.List.Forwarded,
	}
}

// resume begins a watch.
func (in *informer) resume(w *Watch) {
	prompt := w.Start-in.lastHeard < min(promptTime, in.Nodes[in.List.Node].ViewIdleTime/2)
	restarted := in.killed(in.List.Node, Span{min(in.lastHeard, w.Start), w.firstHeard()})
	in.onView = in.onView && in.whole && prompt && !restarted && !w.Forwarded
	in.lastHeard = w.End
	if w.Code != http.StatusOK {
		return
	}
	for name := range in.timeline.byName {
		if in.state[name] != in.timeline.object(name, w.From) {
			in.unsure[name] = true
		}
	}
}

// firstHeard is a time by which the node had taken the request.
func (w *Watch) firstHeard() time.Duration { return min(w.Start+restTime, w.End) }

// take applies the event with an index.
func (in *informer) take(w *Watch, i int) {
	e := w.Events[i]
	if e.Type == watch.Error {
		return
	}
	if e.Type == watch.Deleted {
		in.deleted[e.Name] = e.Object
	}
	in.state.Apply(e)
	delete(in.unsure, e.Name)
	in.versionOfView = in.onView && !in.mayBeDiverted(e)
	in.version = e.Version
	in.whole = e.Type == watch.Bookmark || w.restsAfter(i)
}

// mayBeDiverted says that the next event is the apiserver's next, and has come while the cloud may not have followed the cluster.
func (in *informer) mayBeDiverted(e Event) bool {
	next := in.timeline.after(in.version)
	return in.stillInTrouble(e.At) && len(next) > 0 && next[0].Version == e.Version
}

func (w *Watch) restsAfter(i int) bool {
	next := w.End
	if i+1 < len(w.Events) {
		next = w.Events[i+1].At
	}
	return next-w.Events[i].At >= restTime
}

// has says whether the client has the cluster's state at a version, apart from what a cut catch-up told it early.
func (in *informer) has(version uint64) bool {
	for name, steps := range in.timeline.byName {
		early := in.unsure[name] && len(steps.after(version)) > 0
		if !early && in.state[name] != in.timeline.object(name, version) {
			return false
		}
	}
	return true
}

// expired says whether a watch ended with 410.
func (w *Watch) expired() bool {
	return w.Code == http.StatusGone || len(w.Events) > 0 && w.Events[len(w.Events)-1].Code == http.StatusGone
}

// refused says whether a watch got 410 and nothing else.
func (w *Watch) refused() bool { return w.expired() && len(w.Events) < 2 }

// watched says whether a query's view was kept awake by one watch throughout a span.
func (o *oracle) watched(q Query, during Span) bool {
	return slices.ContainsFunc(o.Sessions, func(s *Session) bool {
		same := s.List.Node == q.Node && s.List.Scope == q.Scope && (s.List.Form == Full || q.Form == Metadata)
		// A watch of a large collection from an old version opens no view.
		return same && slices.ContainsFunc(s.Watches, func(w *Watch) bool {
			opened := o.largest < smallCollection || w == s.Watches[0] && !s.List.Forwarded
			return opened && w.Code == http.StatusOK && !w.Forwarded && !w.expired() && w.contains(Span{during.Start - restTime, during.End})
		})
	})
}
