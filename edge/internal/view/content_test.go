package view

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/watch"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

func object(name string, version uint64, label string) *record.Record {
	r, _ := record.Parse(fmt.Appendf(nil, `{"metadata":{"name":%q,"resourceVersion":"%d","labels":{"l":%q}}}`, name, version, label))
	return r
}

func newReader(c *content, labels string) *Reader {
	m := &Manager{options: Options{Registry: prometheus.NewRegistry()}}
	m.registerMetrics()
	scope, _ := selector.Parse(protocol.Scope{Version: "v1", Resource: "things", Labels: labels})
	resource := &protocol.Resource{}
	matcher, _ := scope.Bind(resource)
	return &Reader{Resource: resource, view: &view{manager: m}, content: c, selector: scope, matcher: matcher}
}

// put publishes one event.
func put(c *content, r *record.Record) {
	c.publish([]*entry{{to: r.Version, changes: []Change{{c.get(r.Key), r, r.Version}}}}, overlay{r.Key: r}, r.Version)
}

func drain(cursor *Cursor) (all []Event, err error) {
	for {
		events, more, err := cursor.Next()
		if all = append(all, events...); more != nil || err != nil {
			return all, err
		}
	}
}

func TestEveryPastStateCanBeListedAndResumedFrom(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		c := newContent(nil, 1, 1)
		reader := newReader(c, "l=in")
		past := map[uint64]State{1: reader.State()}
		want := map[uint64][]*record.Record{1: nil}
		for range rapid.IntRange(1, 20).Draw(t, "steps") {
			changed, version := overlay{}, c.version
			var changes []Change
			for _, name := range rapid.SliceOfNDistinct(rapid.StringMatching("[a-k]"), 1, 10, rapid.ID).Draw(t, "names") {
				version++
				if changed[name] = nil; c.get(name) == nil || rapid.Bool().Draw(t, "stays") {
					changed[name] = object(name, version, rapid.SampledFrom([]string{"in", "out"}).Draw(t, "label"))
				}
				changes = append(changes, Change{c.get(name), changed[name], version})
			}
			e := &entry{to: version, changes: changes}
			if len(changes) > 1 {
				e = batchOf(changes, c.version, version)
			}
			c.publish([]*entry{e}, changed, version)
			if want[version] = (State{objects: c.objects, matcher: reader.matcher}).From(""); rapid.Bool().Draw(t, "lend") {
				past[version] = reader.State()
			}
		}
		for version, objects := range want {
			if lent, ok := past[version]; ok && !slices.Equal(lent.From(""), objects) {
				t.Fatalf("the state lent at %d has changed", version)
			}
			if state, ok := reader.StateAt(version); !ok || !slices.Equal(state.From(""), objects) {
				t.Fatalf("the state at %d is not found again", version)
			}
			cursor, err := reader.Resume(version)
			if err != nil {
				t.Fatal(err)
			}
			events, _ := drain(cursor)
			built, newest := overlay{}, version
			for _, r := range objects {
				built[r.Key] = r
			}
			for _, e := range events {
				if e.Version < newest || e.Record != nil && (built[e.Record.Key] == nil) != (e.Type == watch.Added) {
					t.Fatalf("from %d, %v does not follow", version, e)
				}
				if newest = e.Version; e.Type == watch.Deleted {
					delete(built, e.Record.Key)
				} else if e.Record != nil {
					built[e.Record.Key] = e.Record
				}
			}
			got := slices.Collect(maps.Values(built))
			if record.Sort(got); !slices.Equal(got, want[c.version]) {
				t.Fatalf("from %d, the events do not lead to the present", version)
			}
		}
	})
}

func TestHistoryWaitsForASlowWatcherButNotForEver(t *testing.T) {
	c := newContent(nil, 1, 1)
	reader := newReader(c, "")
	_, slow := reader.Follow()
	_, stalled := reader.Follow()
	for range maxEntries {
		put(c, object("a", c.version+1, ""))
	}
	if events, err := drain(slow); len(events) != maxEntries || err != nil {
		t.Fatalf("the slow watcher got %d events, and %v", len(events), err)
	}
	put(c, object("a", c.version+1, ""))
	if events, err := drain(stalled); len(events) != 0 || !errors.Is(err, ErrExpired) {
		t.Errorf("the stalled watcher got %d events, and %v", len(events), err)
	}
	stalled.Close()
	if _, err := reader.Resume(2); len(c.history) != keptEntries || !errors.Is(err, ErrUncovered) {
		t.Errorf("%d entries are kept, and an old version gives %v", len(c.history), err)
	}
}

func BenchmarkPublishAndWatch(b *testing.B) {
	for _, objects := range []int{2000, 20_000} {
		b.Run(fmt.Sprint(objects), func(b *testing.B) {
			c := newContent(nil, 1, 1)
			for i := range objects {
				put(c, object(fmt.Sprint(i), c.version+1, "in"))
			}
			_, cursor := newReader(c, "l=in").Follow()
			b.ReportAllocs()
			for b.Loop() {
				put(c, object("1000", c.version+1, "in"))
				if events, _, _ := cursor.Next(); len(events) != 1 {
					b.Fatal(events)
				}
			}
		})
	}
}
