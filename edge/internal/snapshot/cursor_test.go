package snapshot

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/watch"
	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/bubble"
)

func TestWatcherEndsWithTheClustersStateAndVersionsNeverFall(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h, c := newHistory(t), newClient(drawFilter(t), rapid.Bool().Draw(t, "bookmarks"))
		cursor, cache := h.feed.Load().Follow(), h.cluster.inside(c.Filter)
		all := []Event{{Version: firstVersion}}
		for range 4 {
			h.grow(t, 4)
			all = append(all, c.drain(t, cursor)...)
			cache.apply(t, c.events...)
			if !maps.Equal(cache, h.cluster.inside(c.Filter)) || cursor.Version() != h.version {
				t.Fatalf("at %d the client has %v, and at %d the cluster %v", cursor.Version(), cache, h.version, h.cluster)
			}
		}
		if !slices.IsSortedFunc(all, func(a, b Event) int { return cmp.Compare(a.Version, b.Version) }) {
			t.Fatalf("versions fall in %v", all)
		}
		if !c.Bookmarks && slices.ContainsFunc(all, func(e Event) bool { return e.Type == watch.Bookmark }) {
			t.Fatal("a bookmark came unasked")
		}
	})
}

func TestResumingFromAnyEventNeverSkipsAndFromTheLastNeverRepeats(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		for range 10 {
			h, c := newHistory(t), newClient(drawFilter(t), rapid.Bool().Draw(t, "bookmarks"))
			cursor := h.feed.Load().Follow()
			var all []Event
			endsBatch := map[int]bool{}
			for range 4 {
				h.grow(t, 1)
				all = append(all, c.drain(t, cursor)...)
				endsBatch[len(all)] = true
			}
			for got := 1; got <= len(all); got++ {
				version, resumes := c.at(all[got-1].Version)
				if !resumes && !endsBatch[got] {
					continue
				}
				again, err := h.feed.Load().Resume(version)
				if !resumes || err != nil {
					t.Fatalf("event %d of %v does not resume (%v), with %+v", got, all, err, c.told)
				}
				rest := newClient(c.Filter, c.Bookmarks).drain(t, again)
				lacking := slices.DeleteFunc(slices.Clone(all[got:]), func(e Event) bool { return e.Type == watch.Bookmark || slices.Contains(rest, e) })
				if len(lacking) > 0 || endsBatch[got] && !slices.Equal(rest, all[got:]) {
					t.Fatalf("after %d of %v comes %v", got, all, rest)
				}
			}
		}
	})
}

func spell(events []Event) (text string) {
	for _, e := range events {
		text += fmt.Sprintf("%.1s%s@%d ", e.Type, cmp.Or(e.Object, &store.Object{}).Key, e.Version)
	}
	return text
}

func feedOf(objects ...*store.Object) *Feed {
	s, feed := New(nil, 10, store.Quiet{Since: 10}), &Feed{}
	for _, o := range objects {
		s.Put(o)
	}
	feed.Publish(s)
	return feed
}

func (f *Feed) step(s *Step) { f.Publish(f.Load().Next(nil, s.To, s)) }

var x, y = object("x", "x", "", 1), object("y", "y", "", 2)

func TestCatchUpIsStampedSoThatOnlyItsEndResumesAfterIt(t *testing.T) {
	at15, at20, again := object("z", "z", "", 15), object("z", "z", "", 20), object("x", "other", "", 15)
	for _, c := range []struct {
		changes          []Change
		plain, bookmarks string
	}{
		{nil, "", ""},
		{[]Change{{Old: x}, {Old: y}}, "Dx@10 Dy@20 ", "Dx@10 Dy@20 B@20 "},
		{[]Change{{New: at15}}, "Az@15 ", "Az@15 B@20 "},
		{[]Change{{New: at15}, {Old: x}, {Old: y}}, "Dx@10 Az@15 Dy@20 ", "Dx@10 Dy@10 Az@15 B@20 "},
		{[]Change{{New: at20}, {Old: x}}, "Dx@10 Az@20 ", "Dx@10 Az@20 B@20 "},
		{[]Change{{x, again}}, "Dx@10 Ax@15 ", "Dx@10 Ax@15 B@20 "},
	} {
		for bookmarks, want := range map[bool]string{false: c.plain, true: c.bookmarks} {
			feed := feedOf(x, y)
			cursor := feed.Load().Follow()
			feed.step(NewCatchUp(10, 20, c.changes))
			if got := spell(newClient(nil, bookmarks).drain(t, cursor)); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	}
}

func TestEventsThatShareAVersionAllArrive(t *testing.T) {
	feed, c := feedOf(x, y), newClient(nil, false)
	cursor := feed.Load().Follow()
	feed.step(&Step{To: 11, Changes: []Change{{Old: x}}})
	first := spell(c.drain(t, cursor))
	feed.step(&Step{Kind: LateEvents, To: 11, Changes: []Change{{Old: y}}})
	resumed, _ := feed.Load().Resume(11)
	if got := first + spell(c.drain(t, cursor)) + spell(c.drain(t, resumed)); got != "Dx@11 Dy@11 Dy@11 " {
		t.Errorf("an open and a resumed watch get %q", got)
	}
	if over, known := feed.Load().Undo(11); !known || len(over) > 0 {
		t.Errorf("version 11 is undone by %v", over)
	}
}

func TestSlowWatcherDoesNotSkipLateEventsThatWereTrimmed(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		feed, c := feedOf(x), newClient(nil, false)
		cursor := feed.Load().Follow()
		next := feed.Load().Next(nil, 10, &Step{Kind: LateEvents, To: 10, Changes: []Change{{Old: x}}})
		time.Sleep(keptWithinBounds)
		next.Trim(0)
		feed.Publish(next)
		if _, err := cursor.Drain(&c.Watcher); !errors.Is(err, ErrExpired) {
			t.Errorf("the watcher gets %q and %v", spell(c.events), err)
		}
	})
}

func TestWatchFromTheFutureGetsOnlyWhatFollowsIt(t *testing.T) {
	feed, c := feedOf(x, y), newClient(nil, false)
	near, _ := feed.Load().Resume(11)
	far, _ := feed.Load().Resume(15)
	feed.step(&Step{To: 11, Changes: []Change{{Old: x}}})
	feed.step(&Step{To: 12, Changes: []Change{{Old: y}}})
	if got := spell(c.drain(t, near)) + spell(c.drain(t, far)); got != "Dy@12 " || near.Future() || !far.Future() {
		t.Errorf("got %q; in the future: %t and %t", got, near.Future(), far.Future())
	}
	feed.step(NewCatchUp(12, 20, nil))
	if _, err := far.Drain(&c.Watcher); !errors.Is(err, ErrUncovered) || far.Version() != 15 {
		t.Errorf("a catch-up over its version leaves it at %d with %v", far.Version(), err)
	}
}

func TestRestartWakesWatchersAndEndsThemAfterTheirLastEvent(t *testing.T) {
	feed, c, why := feedOf(x), newClient(nil, false), errors.New("asleep")
	cursor := feed.Load().Follow()
	feed.step(&Step{To: 11, Changes: []Change{{Old: x}}})
	more, _ := feed.Load().Follow().Drain(&c.Watcher)
	feed.Restart(feed.Load(), why)
	feed.step(&Step{To: 12, Changes: []Change{{New: y}}})
	select {
	case <-more:
	default:
		t.Error("a waiting watcher sleeps on")
	}
	if _, err := cursor.Drain(&c.Watcher); !errors.Is(err, why) || spell(c.events) != "Dx@11 " || cursor.Version() != 11 {
		t.Errorf("the watcher gets %q and %v", spell(c.events), err)
	}
}

func TestFilterThatFailsStopsAWatcherBeforeTheStep(t *testing.T) {
	feed := feedOf(x)
	c, cursor := newClient(func(*store.Object) (bool, error) { return false, store.ErrGone }, true), feed.Load().Follow()
	feed.step(NewCatchUp(10, 20, []Change{{Old: x}}))
	if _, err := cursor.Drain(&c.Watcher); !errors.Is(err, store.ErrGone) || len(c.events) > 0 || cursor.Version() != 10 {
		t.Errorf("the watcher is at %d with %q and %v", cursor.Version(), spell(c.events), err)
	}
}
