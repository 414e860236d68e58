package promise

import (
	"net/http"
	"slices"
	"sort"
	"time"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
)

// oracle adds to a history what the apiserver would have answered.
type oracle struct {
	*History
	// changes is the truth, with each span as short as the writes' answers allow.
	changes []Change
	// deletions has the version at which each UID was deleted.
	deletions map[string]uint64
	timelines map[Query]*timeline
	// largest is the most JSON that the collection ever had.
	largest int64
}

func newOracle(h *History) *oracle {
	o := &oracle{History: h, changes: slices.Clone(h.Truth), deletions: map[string]uint64{}, timelines: map[Query]*timeline{}}
	sizes, total := map[string]int64{}, int64(0)
	for _, c := range h.Truth {
		size := int64(len(c.Object))
		if c.Type == string(watch.Deleted) {
			o.deletions[c.Get("metadata.uid").Str] = c.Version
			size = 0
		}
		total += size - sizes[c.Name]
		sizes[c.Name] = size
		o.largest = max(o.largest, total)
	}
	o.narrowSpans()
	return o
}

// narrowSpans uses that a change is made before its answer, a creation after its request, and all in the order of their versions.
func (o *oracle) narrowSpans() {
	for _, w := range o.Writes {
		if i := o.after(o.versionOf(w)) - 1; i >= 0 {
			o.changes[i].End = min(o.changes[i].End, w.End)
			// A patch that changes nothing has the version of an earlier write.
			if w.Method != http.MethodPatch {
				o.changes[i].Start = max(o.changes[i].Start, w.Start)
			}
		}
	}
	for i := 1; i < len(o.changes); i++ {
		o.changes[i].Start = max(o.changes[i].Start, o.changes[i-1].Start)
	}
	for i := len(o.changes) - 2; i >= 0; i-- {
		o.changes[i].End = min(o.changes[i].End, o.changes[i+1].End)
	}
}

// versionOf returns 0 for a write that was not acknowledged.
func (o *oracle) versionOf(w Write) uint64 {
	switch {
	case !w.Acknowledged():
		return 0
	case w.Method == http.MethodDelete:
		return o.deletions[w.UID]
	}
	return w.Version
}

// after returns the index of the first change after a version.
func (o *oracle) after(version uint64) int {
	return sort.Search(len(o.changes), func(i int) bool { return o.changes[i].Version > version })
}

// versionBy returns the latest version that the collection may have had at a time.
func (o *oracle) versionBy(at time.Duration) uint64 {
	if i := sort.Search(len(o.changes), func(i int) bool { return o.changes[i].Start > at }); i > 0 {
		return o.changes[i-1].Version
	}
	return 0
}

// shared says whether several changes have a version.
func (o *oracle) shared(version uint64) bool {
	return version > 0 && o.after(version)-o.after(version-1) > 1
}

// tight says whether a node's disk budget may have had to evict or refuse a view.
func (o *oracle) tight(node string) bool {
	// Each of a run's scopes may have a dormant view with bodies of its own.
	const mostViews = 16
	return o.Nodes[node].DiskBudget < mostViews*o.largest
}

// timeline returns the truth as a query sees it.
func (o *oracle) timeline(q Query) *timeline {
	key := Query{Scope: q.Scope, Form: min(q.Form, Metadata)}
	if o.timelines[key] == nil {
		o.timelines[key] = newTimeline(o.changes, key.matcher(), key.Form)
	}
	return o.timelines[key]
}

// matcher returns a function that says whether an object's JSON is in the scope.
func (s Scope) matcher() func(string) bool {
	byLabels, err := labels.Parse(s.Labels)
	if err != nil {
		panic(err) // scopes are constants of the tests
	}
	byFields := fields.ParseSelectorOrDie(s.Fields)
	return func(object string) bool {
		hasLabels, hasFields := labels.Set{}, fields.Set{}
		for key, value := range gjson.Get(object, "metadata.labels").ForEach {
			hasLabels[key.Str] = value.Str
		}
		for _, term := range byFields.Requirements() {
			hasFields[term.Field] = gjson.Get(object, term.Field).Str
		}
		return byLabels.Matches(hasLabels) && byFields.Matches(hasFields)
	}
}
