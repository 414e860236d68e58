package promise

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sort"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// checkWhole: every answer is a state that the cluster had, and a list the one at its version.
func checkWhole(o *oracle, broken report) {
	for _, r := range o.Reads {
		if r.Code != http.StatusOK {
			continue
		}
		t := o.timeline(r.Query)
		if r.Name != "" {
			if got := r.Objects[r.Name]; got.Name == "" || got != t.object(r.Name, got.Version) {
				broken("a get has an object that the cluster never had", r.Query, r.End, r.Objects.String())
			}
			continue
		}
		want := t.state(r.Version)
		if r.Unfinished {
			want = firstOf(want, len(r.Objects))
		}
		if r.Version == 0 || !maps.Equal(r.Objects, want) {
			broken("a list is not the cluster's state at its version", r.Query, r.End, fmt.Sprintf("got %v at %d, when the cluster had %v", r.Objects, r.Version, want))
		}
	}
}

func firstOf(state State, count int) State {
	names := slices.Sorted(maps.Keys(state))
	for _, name := range names[min(count, len(names)):] {
		delete(state, name)
	}
	return state
}

// progress is how far the answers to one query had come by a time.
type progress struct {
	by time.Duration
	// content is the version of the last change that they showed. listed is the highest
	// version of the node's own lists: the apiserver's also rises with other resources.
	content, listed uint64
}

// checkForward: a repeated read never shows an earlier state. The promise leaves out the tables that the apiserver renders.
func checkForward(o *oracle, broken report) {
	byQuery := map[Query][]progress{}
	for _, r := range o.Reads {
		if !r.Answered() || r.Form == Table && r.Forwarded {
			continue
		}
		if byQuery[r.Query] == nil {
			byQuery[r.Query] = []progress{{}}
		}
		earlier := byQuery[r.Query]
		before := earlier[sort.Search(len(earlier), func(i int) bool { return earlier[i].by > r.Start })-1]
		next := earlier[len(earlier)-1]
		next.by = r.End
		// An answer also shows a later state that has the same objects.
		windows := append(o.timeline(r.Query).windows(r), o.timeline(r.Query).lastTrue(r))
		i := slices.IndexFunc(windows, func(w window) bool { return w.until > before.content })
		if i < 0 {
			broken("a repeated read shows an earlier state", r.Query, r.End, fmt.Sprintf("got %s after an answer that had the change at %d", r.outcome(), before.content))
			continue
		}
		// An eviction may leave a view that has the same objects at a lower version.
		if !r.Forwarded && r.Version < before.listed && !o.tight(r.Node) {
			broken("a repeated list has a lower version", r.Query, r.End, fmt.Sprintf("went back from %d to %d", before.listed, r.Version))
		}
		next.content = max(next.content, windows[i].from)
		if !r.Forwarded {
			next.listed = max(next.listed, r.Version)
		}
		byQuery[r.Query] = append(earlier, next)
	}
}

// checkOwnWrites: a read that starts after a write was acknowledged has that object as written, or as it was later.
func checkOwnWrites(o *oracle, broken report) {
	reads := slices.SortedFunc(slices.Values(o.Reads), func(a, b Read) int { return cmp.Compare(a.Start, b.Start) })
	writes, written := o.Writes, map[string]map[string]uint64{}
	for node := range o.Nodes {
		written[node] = map[string]uint64{}
	}
	for _, r := range reads {
		for ; len(writes) > 0 && writes[0].End < r.Start; writes = writes[1:] {
			if w := writes[0]; w.Node != "" {
				written[w.Node][w.Name] = max(written[w.Node][w.Name], o.versionOf(w))
			}
		}
		if !r.Answered() {
			continue
		}
		t := o.timeline(r.Query)
		until := t.latest(r).until
		for name, version := range written[r.Node] {
			if until <= version && r.Objects[name] != t.object(name, version) && !lacksWhatLeft(t, r, name, version, o.versionBy(r.End)) {
				broken("a read lacks an acknowledged write", r.Query, r.End, fmt.Sprintf("got %s after the node had acknowledged the write to %s at %d", r.outcome(), name, version))
			}
		}
	}
}

// lacksWhatLeft says that a read lacks an object which, after a write, had left its query again.
func lacksWhatLeft(t *timeline, r Read, name string, written, present uint64) bool {
	_, has := r.Objects[name]
	return !has && slices.ContainsFunc(t.byName[name].after(written).upTo(present), func(s step) bool { return s.Type == watch.Deleted })
}
