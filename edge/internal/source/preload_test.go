package source

import (
	"errors"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/store"
)

func TestPreloadingKeepsTheOrderAndStaysWithinItsBound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var all, loaded, got []*store.Object
		for _, size := range rapid.SliceOf(rapid.SampledFrom([]int{100, 50_000, preloadBytes, 1 << 20})).Draw(t, "sizes") {
			all = append(all, &store.Object{Size: size})
		}
		objects := func(yield func(*store.Object, error) bool) {
			for _, o := range all {
				if !yield(o, nil) {
					return
				}
			}
		}
		preload := func(batch []*store.Object) {
			bytes := 0
			for _, o := range batch {
				bytes += o.Size
			}
			if len(batch) > 1 && bytes > preloadBytes || len(loaded) != len(got) {
				t.Fatalf("%d B are loaded, with %d earlier objects still to be sent", bytes, len(loaded)-len(got))
			}
			loaded = append(loaded, batch...)
		}
		count := rapid.IntRange(0, len(all)).Draw(t, "count")
		for o := range preloaded(objects, count, preload) {
			got = append(got, o)
		}
		if !slices.Equal(got, all[:count]) || !slices.Equal(loaded, got) {
			t.Fatalf("of the first %d, %d were loaded and %d sent, or not in order", count, len(loaded), len(got))
		}
	})
}

func TestPreloadingEndsWithTheError(t *testing.T) {
	failing := func(yield func(*store.Object, error) bool) {
		_ = yield(&store.Object{}, nil) && yield(nil, store.ErrGone) && yield(&store.Object{}, nil)
	}
	var last error
	for _, err := range preloaded(failing, 3, func([]*store.Object) {}) {
		last = err
	}
	if !errors.Is(last, store.ErrGone) {
		t.Errorf("it ends with %v", last)
	}
}
