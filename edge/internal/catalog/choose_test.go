package catalog

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/bubble"
)

// advance moves views as time does: flags come and go, and positions only rise.
func advance(t *rapid.T, all candidates) candidates {
	for i := range all {
		c := &all[i]
		c.live, c.behind, c.resumes = rapid.Bool().Draw(t, "live"), rapid.Bool().Draw(t, "behind"), rapid.Bool().Draw(t, "resumes")
		c.rank.version += rapid.Uint64Range(0, 2).Draw(t, "progress")
		if rapid.IntRange(0, 20).Draw(t, "restored") == 10 {
			c.rank = rank{c.rank.epoch + 1, 1}
		}
	}
	return rapid.Permutation(all).Draw(t, "order")
}

func TestRepeatedReadNeverGoesBackAndPrefersALiveViewThenItsOwn(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		all := candidates{{own: true}, {}, {}, {}}
		var answered rank
		for range 20 {
			all = advance(t, all)
			chosen := all.forState()
			for _, c := range all {
				if c.behind || slices.ContainsFunc(all, func(other candidate) bool { return other.rank.compare(c.rank) > 0 }) {
					continue
				}
				if chosen == nil || c.live && !chosen.live || c.live == chosen.live && c.own && !chosen.own {
					t.Fatalf("%+v is chosen over %+v", chosen, c)
				}
			}
			if chosen == nil {
				continue
			}
			if chosen.behind || chosen.rank.compare(answered) < 0 {
				t.Fatalf("%+v is chosen after %+v", chosen, answered)
			}
			answered = chosen.rank
		}
	})
}

func TestPastComesFromThePresentEpochAndAWatchNeverWaitsOnADormantView(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		all := candidates{{own: true}, {}, {}}
		for range 20 {
			all = advance(t, all)
			q := &Query{Watch: rapid.Bool().Draw(t, "watch"), From: rapid.Uint64Range(1, 20).Draw(t, "from")}
			c := all.forPast(q)
			if c != nil && (!c.resumes || c.rank.epoch != all.furthest().epoch || q.Watch && !c.live && (c.own || c.rank.version <= q.From)) {
				t.Fatalf("%+v gets %+v", q, c)
			}
			ideal := func(c candidate) bool { return c.live && c.resumes && c.rank.epoch == all.furthest().epoch }
			if slices.ContainsFunc(all, ideal) && (c == nil || !c.live) {
				t.Fatalf("%+v gets %+v of %+v", q, c, all)
			}
		}
	})
}

func TestAllowanceFollowsWhatReadersWant(t *testing.T) {
	const size = 50 << 10
	for name, c := range map[string]struct {
		story func(*demand)
		size  int64
		want  int64
	}{
		"unread":                 {func(*demand) {}, size, size + 16<<10},
		"unread and large":       {func(*demand) {}, 32 << 20, 240<<10 + 1<<20},
		"read in full":           {func(d *demand) { d.join(full, "", true, 0) }, size, unlimited},
		"left before it came":    {func(d *demand) { d.join(full, "", false, 0); d.leave(full, 0) }, size, unlimited},
		"left, and then it came": {func(d *demand) { d.join(full, "", false, 0); d.leave(full, 0); d.caughtUp(700) }, 0, 700 + 16<<10},
		"paid up to leaving":     {func(d *demand) { d.join(full, "", true, 5); d.leave(full, 900) }, 0, 900 + 16<<10},
		"a table awaits it":      {func(d *demand) { d.join(frugal, "", false, 7) }, size, 7 + SmallView},
		"a table pays nothing":   {func(d *demand) { d.join(frugal, "", true, 0); d.leave(frugal, 900) }, 0, 16 << 10},
		"a page of all":          {func(d *demand) { d.join(frugal, "", false, 0); d.page = 10 }, size, unlimited},
		"a page of a part":       {func(d *demand) { d.join(frugal, "", false, 0); d.page = 9 }, size, SmallView},
	} {
		var d demand
		c.story(&d)
		if got := d.allowance(10, c.size); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
}

func gaveUp(why error, bytes int64) *mirror.Status {
	return &mirror.Status{State: mirror.State{Problem: why}, Bytes: bytes, Objects: 25}
}

func TestViewThatWasFetchedInVainWaitsLongerEachTime(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		d, v := newDeclined(), &view{scope: nodetest.Scope("")}
		waits := func(s *mirror.Status) time.Duration {
			d.note(v, s, demand{pending: full})
			began := time.Now()
			for d.find(&Query{Scope: v.scope}, full) != nil {
				time.Sleep(time.Second)
			}
			return max(time.Since(began)-time.Second, 0)
		}
		wasted, offered := gaveUp(store.ErrOverBudget, 1<<20), gaveUp(errors.Join(store.ErrOverBudget, mirror.ErrDeclined), 1<<20)
		got := fmt.Sprint(waits(gaveUp(errSlow, 0)), waits(wasted), waits(wasted), waits(wasted), waits(wasted), waits(offered))
		if got != "0s 1m0s 4m0s 16m0s 1h0m0s 15s" || !errors.Is(d.overBudget(), store.ErrOverBudget) {
			t.Errorf("the waits are %s, and the health %v", got, d.overBudget())
		}
		d.forget(v)
		if err := d.overBudget(); err != nil {
			t.Errorf("a live view leaves %v", err)
		}
	})
}

func TestCostlyViewTurnsAwayOnlyFrugalReadersUntilTheirPagesAddUp(t *testing.T) {
	d, v := newDeclined(), &view{scope: nodetest.Scope("")}
	d.note(v, gaveUp(mirror.ErrCostly, 0), demand{pending: frugal, page: 10})
	page := &Query{Scope: v.scope, Page: 10}
	if d.find(page, frugal) == nil || d.find(page, full) != nil || d.overBudget() != nil {
		t.Error("it is not declined for frugal readers alone")
	}
	if d.find(&Query{Scope: v.scope, Page: 25}, frugal) != nil || d.find(&Query{Scope: v.scope, Metadata: true}, frugal) != nil {
		t.Error("a page of everything, or the metadata, is declined too")
	}
	if second, third := d.countPage(page), d.countPage(page); second || !third || d.find(page, frugal) != nil {
		t.Errorf("the pages add up after two: %t, after three: %t", second, third)
	}
}
