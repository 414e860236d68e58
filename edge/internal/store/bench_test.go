package store

import (
	"fmt"
	"slices"
	"testing"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

// BenchmarkReadPastTheCache reads 20,000 bodies of 3 kB, which is far more than the cache holds.
func BenchmarkReadPastTheCache(b *testing.B) {
	s, all := open(b, b.TempDir(), seal.Key{}, roomy), podsOf("a", 20_000, 3000)
	fill(b, s, "a", all)
	s.Upkeep(0)
	objects := objectsOf(all.records())
	for _, together := range []int{1, 40} {
		b.Run(fmt.Sprint("together=", together), func(b *testing.B) {
			for b.Loop() {
				for batch := range slices.Chunk(objects, together) {
					s.Bodies.Preload(batch)
					for _, o := range batch {
						_, err := s.Bodies.JSON(o)
						must(b, err)
					}
				}
			}
		})
	}
}

// BenchmarkChangeEveryObject replaces 2,000 bodies of 1 kB, ten to a commit, and erases the old ones.
func BenchmarkChangeEveryObject(b *testing.B) {
	s, all := open(b, b.TempDir(), seal.Key{}, roomy), podsOf("a", 2000, 1000)
	v := fill(b, s, "a", all)
	for b.Loop() {
		for batch := range slices.Chunk(all.records(), 10) {
			c := &Commit{Content: v.Record().Content}
			c.Content.Version++
			for _, r := range batch {
				c.Bodies = append(c.Bodies, pod(r.Key, c.Content.Version, 1000))
			}
			c.Put = objectsOf(c.Bodies)
			must(b, v.Commit(c))
		}
		s.Upkeep(0)
	}
}
