package smallset

import (
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
	"pgregory.net/rapid"
)

func TestSetIsLikeAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var values [5]int
		var got Set[int]
		want := sets.New[*int]()
		for range 30 {
			member := &values[rapid.IntRange(0, len(values)-1).Draw(t, "member")]
			if rapid.Bool().Draw(t, "add") {
				got.Add(member)
				want.Insert(member)
			} else {
				got.Remove(member)
				want.Delete(member)
			}
			all := slices.Collect(got.All)
			if len(all) != want.Len() || !want.HasAll(all...) || got.Has(member) != want.Has(member) || got.Empty() != (want.Len() == 0) {
				t.Fatalf("got %v, want %v", all, want)
			}
		}
	})
}
