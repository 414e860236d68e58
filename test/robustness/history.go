// Package robustness runs a seeded workload through the real programs under
// seeded faults, records what clients saw, and checks each promise against the
// apiserver's own account of events.
package robustness

import (
	"fmt"
	"maps"
	"slices"
	"sort"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/metarelay/metarelay/test/internal/api"
)

// History is one run. Times are ticks of one counter, so they order what happened and say nothing of durations.
type History struct {
	// Truth is every event of the collection, from when it was empty.
	Truth   []api.Event
	Reads   []Read
	Watches []Watch
	// Writes are those that a node acknowledged.
	Writes []Write
	// Calms are the times in which no fault was at work and the relay had caught up.
	Calms []Span
	// Bystanders are watches on a node that no fault was aimed at, each while the cloud and the cluster were left alone.
	Bystanders []Watch
}

// Span is from the start of something to its end.
type Span struct{ Start, End int64 }

// Query is what a client asked for, of which node.
type Query struct{ Node, Labels string }

// Read is one list.
type Read struct {
	Query
	Span
	// Code is 0 where the node was not running.
	Code    int
	Version uint64
	Objects State
}

// Watch is one connection of a watcher.
type Watch struct {
	Query
	Span
	From   uint64
	Events []api.Event
	// Ticks has the time of each event.
	Ticks []int64
	// Closed says that the node ended the watch, although it was running.
	Closed bool
	// Settled is a version that the watcher had every reason to have reached: the relay was left to catch up.
	Settled uint64
}

// Write is a write through a node. Version is that of its event.
type Write struct {
	Node    string
	Acked   int64
	Version uint64
}

// State maps names to objects' JSON.
type State map[string]string

func (q Query) matches(object string) bool {
	selector, err := labels.Parse(q.Labels)
	set := labels.Set{}
	for key, value := range gjson.Get(object, "metadata.labels").Map() {
		set[key] = value.Str
	}
	return err == nil && object != "" && selector.Matches(set)
}

// oracle answers what the apiserver would have, from the truth.
type oracle struct {
	truth  []api.Event
	byName map[string][]api.Event
	seen   map[string][]api.Event
}

func newOracle(h *History) *oracle {
	o := &oracle{truth: h.Truth, byName: map[string][]api.Event{}, seen: map[string][]api.Event{}}
	for _, e := range h.Truth {
		o.byName[e.Name] = append(o.byName[e.Name], e)
	}
	return o
}

// after returns the index of the first event after a version.
func after(events []api.Event, version uint64) int {
	return sort.Search(len(events), func(i int) bool { return events[i].Version > version })
}

func (o *oracle) object(name string, version uint64) string {
	events := o.byName[name]
	if i := after(events, version); i > 0 && events[i-1].Type != "DELETED" {
		return events[i-1].Object
	}
	return ""
}

func (o *oracle) state(q Query, version uint64) State {
	state := State{}
	for name := range o.byName {
		if object := o.object(name, version); q.matches(object) {
			state[name] = object
		}
	}
	return state
}

// events returns what a watcher of a query gets after a version. A DELETED event has the object's last content.
func (o *oracle) events(q Query, from uint64) []api.Event {
	all, known := o.seen[q.Labels]
	if !known {
		for _, e := range o.truth {
			before := o.object(e.Name, e.Version-1)
			switch was, is := q.matches(before), q.matches(o.object(e.Name, e.Version)); {
			case was && is:
				all = append(all, api.Event{Type: "MODIFIED", Name: e.Name, Version: e.Version, Object: e.Object})
			case is:
				all = append(all, api.Event{Type: "ADDED", Name: e.Name, Version: e.Version, Object: e.Object})
			case was:
				all = append(all, api.Event{Type: "DELETED", Name: e.Name, Version: e.Version, Object: restamp(before, e.Version)})
			}
		}
		o.seen[q.Labels] = all
	}
	return all[after(all, from):]
}

func restamp(object string, version uint64) string {
	old := gjson.Get(object, "metadata.resourceVersion")
	return fmt.Sprintf(`%s"%d"%s`, object[:old.Index], version, object[old.Index+len(old.Raw):])
}

func (s State) apply(e api.Event) {
	if delete(s, e.Name); e.Type != "DELETED" {
		s[e.Name] = e.Object
	}
}

func (s State) String() string {
	var names []string
	for _, name := range slices.Sorted(maps.Keys(s)) {
		names = append(names, fmt.Sprintf("%s@%d", name, api.VersionOf(gjson.Parse(s[name]))))
	}
	return fmt.Sprint(names)
}
