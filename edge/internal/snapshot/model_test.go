package snapshot

import (
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/watch"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const firstVersion = 10

var (
	keys  = []string{"a/p", "a/pp", "a/q", "ab/p", "b/p", "b/q"}
	onOne = Filter(func(o *store.Object) (bool, error) { return o.Node == "one", nil })
)

func object(key, uid, node string, version uint64) *store.Object {
	return &store.Object{Key: key, UID: uid, Node: node, Version: version, Size: 100 + len(key), Digest: protocol.DigestOf(fmt.Append(nil, key, uid, version))}
}

// state is the model of a snapshot.
type state map[string]*store.Object

func stateOf(s *Snapshot, over Overlay) state {
	found := state{}
	for o := range s.Objects(Range{}, over) {
		found[o.Key] = o
	}
	return found
}

func (s state) inside(f Filter) state {
	part := maps.Clone(s)
	maps.DeleteFunc(part, func(_ string, o *store.Object) bool {
		has, _ := f.Has(o)
		return !has
	})
	return part
}

// apply is a client's cache. It fails for an event that does not fit.
func (s state) apply(t rapid.TB, events ...Event) {
	for _, e := range events {
		if e.Type == watch.Bookmark {
			continue
		}
		held := s[e.Object.Key]
		if (held == nil) != (e.Type == watch.Added) || held != nil && held.UID != e.Object.UID {
			t.Fatalf("%s of %+v does not fit %+v", e.Type, e.Object, held)
		}
		s[e.Object.Key] = e.Object
		if e.Type == watch.Deleted {
			delete(s, e.Object.Key)
		}
	}
}

// history is a cluster, and a view that sees some of its changes as events and the others in catch-ups.
type history struct {
	feed    Feed
	version uint64
	cluster state
	// states has the cluster at every version, and seen the view at each of its positions.
	states map[uint64]state
	seen   []*Snapshot
	hidden map[uint64]bool
}

func newHistory(t *rapid.T) *history {
	h := &history{version: firstVersion, cluster: state{}, hidden: map[uint64]bool{}}
	s := New(nil, firstVersion, store.Quiet{Since: firstVersion})
	for _, key := range keys {
		if rapid.Bool().Draw(t, "exists") {
			h.cluster[key] = object(key, key, drawNode(t), 1)
			s.Put(h.cluster[key])
		}
	}
	h.states = map[uint64]state{firstVersion: maps.Clone(h.cluster)}
	h.publish(s)
	return h
}

func drawNode(t *rapid.T) string { return rapid.SampledFrom([]string{"one", "two"}).Draw(t, "node") }

func drawFilter(t *rapid.T) Filter {
	if rapid.Bool().Draw(t, "filtered") {
		return onOne
	}
	return nil
}

func (h *history) publish(s *Snapshot) {
	h.feed.Publish(s)
	h.seen = append(h.seen, h.feed.Load())
}

// write moves the cluster by one version, which may belong to another resource.
func (h *history) write(t *rapid.T) (changes []Change) {
	h.version++
	key := rapid.SampledFrom(keys).Draw(t, "key")
	switch old, kind := h.cluster[key], rapid.IntRange(0, 3).Draw(t, "kind"); {
	case kind == 3:
	case old != nil && kind == 0:
		delete(h.cluster, key)
		changes = []Change{{Old: old}}
	default:
		uid := fmt.Sprint(h.version)
		if old != nil {
			uid = old.UID
		}
		h.cluster[key] = object(key, uid, drawNode(t), h.version)
		changes = []Change{{old, h.cluster[key]}}
	}
	h.states[h.version] = maps.Clone(h.cluster)
	return changes
}

func (h *history) event(t *rapid.T) {
	var steps []*Step
	if changes := h.write(t); changes != nil {
		steps = append(steps, &Step{To: h.version, Changes: changes})
	}
	h.publish(h.feed.Load().Next(nil, h.version, steps...))
}

func (h *history) catchUp(t *rapid.T) {
	from := h.version
	for range rapid.IntRange(1, 12).Draw(t, "missed") {
		h.hidden[h.version] = h.version != from
		h.write(t)
	}
	var changes []Change
	for _, key := range keys {
		if old := h.states[from][key]; old != h.cluster[key] {
			changes = append(changes, Change{old, h.cluster[key]})
		}
	}
	h.publish(h.feed.Load().Next(nil, h.version, NewCatchUp(from, h.version, changes)))
}

func (h *history) grow(t *rapid.T, most int) *Snapshot {
	for _, missed := range rapid.SliceOfN(rapid.Bool(), 1, most).Draw(t, "steps") {
		if missed {
			h.catchUp(t)
		} else {
			h.event(t)
		}
	}
	return h.feed.Load()
}

// client is a watcher that records.
type client struct {
	Watcher
	events []Event
	told   []Told
}

func newClient(filter Filter, bookmarks bool) *client {
	c := &client{}
	c.Watcher = Watcher{
		Filter: filter, Bookmarks: bookmarks, Announce: func(told Told) { c.told = append(c.told, told) },
		Send: func(e Event) error {
			c.events = append(c.events, e)
			return nil
		},
	}
	return c
}

func (c *client) drain(t rapid.TB, cursor *Cursor) []Event {
	c.events = nil
	if _, err := cursor.Drain(&c.Watcher); err != nil {
		t.Fatal(err)
	}
	return slices.Clone(c.events)
}

// at returns where a client that names a version really is, by what Told promises.
func (c *client) at(version uint64) (uint64, bool) {
	for _, told := range c.told {
		if told.First <= version && version <= told.Last && version != told.To {
			return told.To, version == told.Last && told.Closed
		}
	}
	return version, true
}
