package promise

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/test/internal/api"
)

func at(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

func span(start, end float64) Span { return Span{at(start), at(end)} }

func change(kind watch.EventType, name string, version uint64, content string, when float64) Change {
	text := fmt.Sprintf(`{"metadata":{"name":%q,"uid":"uid-%[1]s","resourceVersion":"%d"},"data":%q}`, name, version, content)
	return Change{api.Event{Type: string(kind), Name: name, Version: version, Object: text}, span(when, when)}
}

// The truth has a calm until second 20, an outage from 21 to 100, and a calm from 110.
var truth = []Change{
	change(watch.Added, "a", 2, "one", 1),
	change(watch.Added, "b", 3, "one", 3),
	change(watch.Modified, "a", 4, "two", 11),
	change(watch.Added, "c", 5, strings.Repeat("x", 3000), 30),
	change(watch.Deleted, "a", 6, "two", 31),
	change(watch.Modified, "b", 7, "two", 32),
	change(watch.Modified, "b", 8, "three", 33),
	change(watch.Deleted, "c", 9, strings.Repeat("x", 3000), 112),
}

var all = Query{Node: "n"}

func object(version uint64) Object { return ParseObject(truth[version-2].Object, Full) }

// event is the apiserver's.
func event(version uint64, when float64) Event {
	return Event{Type: watch.EventType(truth[version-2].Type), Object: object(version), At: at(when), Bytes: 100}
}

// stamped is the deletion of a, as a catch-up has it.
func stamped(version uint64, when float64) Event {
	e := event(6, when)
	e.Version = version
	return e
}

func bookmark(version uint64, when float64) Event {
	return Event{Type: watch.Bookmark, Object: Object{Version: version}, At: at(when)}
}

func errorEvent(code int, when float64) Event {
	return Event{Type: watch.Error, Code: code, At: at(when)}
}

func list(when float64, version uint64, objects ...uint64) Read {
	r := Read{Query: all, Span: span(when, when+0.01), Code: http.StatusOK, Pages: 1, Version: version, Objects: State{}, Bytes: 1000}
	for _, v := range objects {
		r.Objects[object(v).Name] = object(v)
	}
	return r
}

// get has 404 without an object.
func get(when float64, name string, objects ...uint64) Read {
	r := list(when, 0, objects...)
	r.Query = Get("n", name)
	if len(objects) == 0 {
		r.Code = http.StatusNotFound
	}
	return r
}

func refusal(when float64, q Query) Read {
	return Read{Query: q, Span: span(when, when+0.01), Code: http.StatusServiceUnavailable, Pages: 1}
}

func warned(r Read, age string) Read {
	r.Warning = `299 - "metarelay is offline: this answer may be stale (` + age + ` old)"`
	return r
}

func watching(from uint64, start, end float64, events ...Event) *Watch {
	return &Watch{Span: span(start, end), From: from, Code: http.StatusOK, Events: events, Left: true}
}

// The sessions of a sound history.
const (
	withBookmarks = iota
	withoutBookmarks
	sheltered
)

func sound() *History {
	settings := Settings{ViewIdleTime: time.Minute, ResyncPeriod: time.Hour, DiskBudget: 1 << 20, MemoryBudget: 1 << 20}
	onBystander := list(1.5, 2, 2)
	onBystander.Node = "bystander"
	return &History{
		Nodes:  map[string]Settings{"n": settings, "bystander": settings},
		Truth:  slices.Clone(truth),
		Faults: []Fault{{"link cut", "n", CutsLink, span(21, 100)}},
		Calms:  []Calm{{span(2, 20), 2, 4}, {span(110, 120), 8, 9}},
		Reads: []Read{
			list(4, 3, 2, 3), get(5, "c"), list(12, 4, 4, 3), get(13, "a", 4), warned(list(70, 4, 4, 3), "49s"),
			list(111, 8, 5, 8), get(111.5, "c", 5), get(113, "c"), list(114, 9, 8),
		},
		Writes: []Write{
			{Node: "n", Method: http.MethodPatch, Span: span(10.9, 11.1), Code: http.StatusOK, Name: "a", Version: 4},
			{Node: "n", Method: http.MethodDelete, Span: span(111.9, 112.1), Code: http.StatusOK, Name: "c", UID: "uid-c"},
		},
		Sessions: []*Session{
			withBookmarks: {List: list(1.5, 2, 2), Bookmarks: true, Watches: []*Watch{
				watching(2, 1.52, 130, event(3, 3), event(4, 11), stamped(4, 101), event(5, 101), event(8, 101), bookmark(8, 101), event(9, 112)),
			}},
			withoutBookmarks: {List: list(12, 4, 4, 3), Watches: []*Watch{
				watching(4, 12.02, 105, stamped(4, 101), event(5, 101), event(8, 101)), watching(8, 105.01, 130, event(9, 112)),
			}},
			sheltered: {List: onBystander, Watches: []*Watch{
				watching(2, 1.52, 130, event(3, 3), event(4, 11), event(5, 30), event(6, 31), event(7, 32), event(8, 33), event(9, 112)),
			}},
		},
		Shelters: []Shelter{{"bystander", Calm{span(20, 100), 4, 8}}},
		Samples:  []Sample{{Node: "n", Span: span(69, 69.1), ViewBytes: 500, MemoryBytes: 500, Lag: at(48)}},
		Bills:    []Bill{{"n", span(3.5, 4.5), 200_000}, {"bystander", span(20, 100), 10_000}},
	}
}

// read returns the read that starts at a time.
func (h *History) read(when float64) *Read {
	return &h.Reads[slices.IndexFunc(h.Reads, func(r Read) bool { return r.Start == at(when) })]
}

func (h *History) add(reads ...Read) {
	h.Reads = append(h.Reads, reads...)
	slices.SortFunc(h.Reads, func(a, b Read) int { return cmp.Compare(a.End, b.End) })
}

// write adds one through the node, between the two that are there.
func (h *History) write(name string, version uint64, code int, during Span) {
	h.Writes = slices.Insert(h.Writes, 1, Write{Node: "n", Method: http.MethodPatch, Span: during, Code: code, Name: name, Version: version})
}

func (h *History) configure(edit func(*Settings)) {
	settings := h.Nodes["n"]
	edit(&settings)
	h.Nodes["n"] = settings
}

func (h *History) firstWatch(session int) *Watch { return h.Sessions[session].Watches[0] }

func (h *History) rewatch(watches ...*Watch) { h.Sessions[withoutBookmarks].Watches = watches }

func (w *Watch) drop(i int) { w.Events = slices.Delete(w.Events, i, i+1) }
