package promise

import (
	"fmt"
	"net/http"
	"slices"

	"k8s.io/apimachinery/pkg/watch"
)

// checkResumable: a watch brings the cluster's changes or their net effect, skips
// nothing, repeats nothing to a client that has had it all, and fails only with a 410 that it needs.
func checkResumable(o *oracle, broken report) {
	for _, s := range o.Sessions {
		o.informer(s).checkWatches(broken)
	}
}

func (in *informer) checkWatches(broken report) {
	for _, w := range in.Watches {
		in.resume(w)
		resumedWhole := in.whole
		if w.refused() && resumedWhole && (in.onView && !in.diverted(w) || in.nothingHappened(w)) {
			broken("a client that had it all gets 410", in.List.Query, w.End, fmt.Sprintf("resuming from %d", w.From))
		}
		for i, e := range w.Events {
			before := in.state[e.Name]
			rule := in.objection(e, resumedWhole)
			in.take(w, i)
			if rule == "" && in.whole && e.Type != watch.Error && !in.hasAState(e) {
				rule = "a watcher is left with a state that the cluster never had"
			}
			if rule != "" {
				broken(rule, in.List.Query, e.At, fmt.Sprintf("from %d got %v, having %v; now it has %v, and the cluster had %v", w.From, e, before, in.state, in.timeline.state(in.version)))
				return
			}
		}
	}
}

// nothingHappened says that even a restarted node has all since a watch's version, as there is nothing.
// It cannot know that of a version from the apiserver's history.
func (in *informer) nothingHappened(w *Watch) bool {
	held := !in.tight(in.List.Node) && in.versionOfView && len(in.state) > 0
	return held && in.versionBy(w.End) <= w.From
}

// objection returns the rule that the next event breaks, if any.
func (in *informer) objection(e Event, resumedWhole bool) string {
	had, has := in.state[e.Name]
	switch {
	case e.Type == watch.Error && e.Code != http.StatusGone:
		return "a watch ends with another error than 410"
	case e.Type == watch.Error:
		return ""
	case e.Version < in.version || e.Version == in.version && (e.Type == watch.Added || e.Type == watch.Modified):
		return "an event comes late or twice"
	case e.Type == watch.Bookmark && !in.Bookmarks:
		return "a watcher gets a bookmark that it did not allow"
	case e.Type == watch.Bookmark:
		return ""
	case e.Type != watch.Deleted && e.Object != in.timeline.object(e.Name, e.Version):
		return "an event has an object that the cluster never had"
	case e.Type == watch.Deleted && !has && resumedWhole && in.deleted[e.Name].Sum == e.Sum:
		return "a deletion comes twice"
	case in.unsure[e.Name]:
		return ""
	case has == (e.Type == watch.Added) || has && had.UID != e.UID:
		return "an event does not fit what the watcher has"
	case e.Type == watch.Deleted && (e.Sum != had.Sum || !in.leavesAfter(had)):
		return "a deletion is not of the object that the watcher has, or never happened"
	}
	return ""
}

func (in *informer) leavesAfter(object Object) bool {
	return slices.ContainsFunc(in.timeline.byName[object.Name].after(object.Version), func(s step) bool { return s.Type == watch.Deleted })
}

// hasAState is for a client that has all of what was sent, up to an event.
func (in *informer) hasAState(last Event) bool {
	switch {
	case in.has(in.version):
		return true
	case last.Type == watch.Bookmark:
		return false
	case in.shared(in.version):
		return true // the rest of that version may still be on its way
	case in.Bookmarks:
		return false // a catch-up would have ended with one
	}
	// A catch-up without deletions ends with its last change, which may be before its own end.
	return slices.ContainsFunc(in.timeline.after(in.version).upTo(in.versionBy(last.At)), func(s step) bool { return in.has(s.Version) })
}
