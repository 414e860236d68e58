package snapshot

import (
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/bubble"
	"github.com/metarelay/metarelay/pkg/protocol"
)

func TestEverySnapshotKeepsTheStateAndTotalsOfItsVersion(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHistory(t)
		h.grow(t, 20)
		for _, s := range h.seen {
			want := h.states[s.Version]
			var digest protocol.Digest
			var bytes, memory int64
			for _, o := range want {
				digest, bytes, memory = digest.Plus(o.Digest), bytes+int64(o.Size), memory+o.Memory()
			}
			if !maps.Equal(stateOf(s, nil), want) || s.Len() != len(want) || s.Digest != digest || s.Bytes != bytes || s.Memory != memory {
				t.Fatalf("the snapshot of %d is %+v with %v, want %v", s.Version, s, stateOf(s, nil), want)
			}
			if slices.ContainsFunc(keys, func(key string) bool { return s.Get(key) != want[key] }) || s.Latest() != h.feed.Load() {
				t.Fatalf("the snapshot of %d gets other objects than it lists, or does not lead to the present", s.Version)
			}
		}
	})
}

func TestObjectsAreTheRangeOfTheOverlaidStateInKeyOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHistory(t)
		s, model, over := h.feed.Load(), maps.Clone(h.cluster), Overlay{}
		if rapid.IntRange(0, 5).Draw(t, "unloaded") == 5 {
			s, model = nil, state{}
		}
		for key, present := range rapid.MapOf(rapid.SampledFrom(keys), rapid.Bool()).Draw(t, "overlay") {
			over[key] = nil
			if present {
				over[key] = object(key, "overlaid", "", 99)
			}
			model[key] = over[key]
		}
		for _, prefix := range []string{"", "a", "a/", "a/p", "b/", "c"} {
			for _, start := range append([]string{"", "a/p\x00", "z"}, keys...) {
				var want []*store.Object
				for _, key := range keys {
					if model[key] != nil && strings.HasPrefix(key, prefix) && key >= start {
						want = append(want, model[key])
					}
				}
				objects := s.Objects(Range{prefix, start}, over)
				// Breaking off panics if the sequence goes on, and must leave it whole for the next pass.
				for o := range objects {
					if len(want) > 0 && o == want[len(want)/2] {
						break
					}
				}
				if got := slices.Collect(objects); !slices.Equal(got, want) {
					t.Fatalf("%q from %q has %v, want %v", prefix, start, got, want)
				}
			}
		}
	})
}

func TestUndoGivesEachVersionThatTheViewSawAndNoOther(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h := newHistory(t)
		h.grow(t, 12)
		for _, s := range h.seen {
			for version := uint64(firstVersion - 1); version <= s.Version+1; version++ {
				over, known := s.Undo(version)
				covered := version >= firstVersion && (version > s.Version || !h.hidden[version])
				if known != (covered && version <= s.Version) || s.Resumes(version) != covered {
					t.Fatalf("at %d, version %d: undone %t, resumes %t", s.Version, version, known, s.Resumes(version))
				}
				if known && !maps.Equal(stateOf(s, over), h.states[version]) {
					t.Fatalf("at %d, version %d is %v, want %v", s.Version, version, stateOf(s, over), h.states[version])
				}
			}
		}
	})
}

func TestAfterARestartOnlyVersionsWithThePresentStateResume(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h, filter := newHistory(t), drawFilter(t)
		s := h.grow(t, 12)
		restarted := New(nil, s.Version, s.Quiet(filter))
		unchanged := true
		for version := s.Version; version >= firstVersion; version-- {
			if !h.hidden[version] {
				unchanged = unchanged && maps.Equal(h.states[version].inside(filter), h.cluster.inside(filter))
			}
			want := unchanged && !h.hidden[version]
			if got := restarted.Resumes(version); got && !want || want && !got && len(s.Quiet(filter).Gaps) < maxGaps {
				t.Fatalf("with %+v, %d resumes: %t", s.Quiet(filter), version, got)
			}
		}
	})
}

func TestQuietHistoryMergesItsOldestGaps(t *testing.T) {
	s := New(nil, 10, store.Quiet{Since: 10})
	for range 3 * maxGaps {
		s = s.Next(nil, s.Version+5, NewCatchUp(s.Version, s.Version+5, nil))
	}
	quiet := s.Quiet(nil)
	restarted := New(nil, s.Version, quiet)
	if len(quiet.Gaps) != maxGaps || !restarted.Resumes(10) || restarted.Resumes(12) || !restarted.Resumes(s.Version-5) {
		t.Errorf("the history is %+v", quiet)
	}
}

func TestTrimmedLogIsRightOrSaysThatItLacksAVersion(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			h := newHistory(t)
			slow := h.feed.Load().Follow()
			whole := h.grow(t, 12)
			time.Sleep(catchUpKept)
			limit := rapid.Int64Range(0, whole.LogMemory()).Draw(t, "memory")
			s := whole.Next(nil, whole.Version)
			s.Trim(limit)
			h.publish(s)
			if s.LogMemory() > limit || s.LogMemory() < 0 || !s.Resumes(s.Version) || !whole.Resumes(firstVersion) {
				t.Fatalf("trimmed to %d, the log takes %d from %d on", limit, s.LogMemory(), s.log.floor)
			}
			for version, want := range h.states {
				if over, known := s.Undo(version); known && !maps.Equal(stateOf(s, over), want) {
					t.Fatalf("version %d is wrong", version)
				}
			}
			c, cache := newClient(nil, false), maps.Clone(h.states[firstVersion])
			_, err := slow.Drain(&c.Watcher)
			cache.apply(t, c.events...)
			if trimmed := s.LogMemory() < whole.LogMemory(); trimmed != errors.Is(err, ErrFellBehind) || !trimmed && !maps.Equal(cache, h.cluster) {
				t.Fatalf("a slow watcher gets %v and %v", c.events, err)
			}
		})
	})
}

func TestTrimLeavesWatchersTimeToGetToAStep(t *testing.T) {
	small, large := object("a/p", "1", "", 1), &store.Object{Key: "a/p", Size: maxReplaced + 1}
	for name, c := range map[string]struct {
		step *Step
		kept time.Duration
	}{
		"event":       {&Step{To: 11, Changes: []Change{{Old: small}}}, keptWithinBounds},
		"large event": {&Step{To: 11, Changes: []Change{{Old: large}}}, keptAnyway},
		"catch-up":    {NewCatchUp(10, 11, []Change{{Old: large}}), catchUpKept},
	} {
		bubble.Test(t, func(t *testing.T) {
			s := New(nil, 10, store.Quiet{Since: 10}).Next(nil, 11, c.step)
			time.Sleep(c.kept - time.Millisecond)
			s.Trim(0)
			early := !s.Resumes(10)
			time.Sleep(time.Millisecond)
			s.Trim(0)
			if early || s.Resumes(10) {
				t.Errorf("the %s is not kept for exactly %v", name, c.kept)
			}
		})
	}
}
