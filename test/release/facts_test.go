//go:build release

package release

import (
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"
)

// facts are what users can rely on in one version, each as a short sentence. A later version may only add to them.
type facts = sets.Set[string]

// lost returns the facts that no longer hold, sorted.
func lost(before, after facts) []string { return sets.List(before.Difference(after)) }

// expectKept fails the test for each of a release's facts that does not hold today.
func expectKept(t *testing.T, before, after facts) {
	t.Helper()
	if len(before) == 0 {
		t.Fatal("nothing was learnt from the release, so nothing is checked")
	}
	t.Logf("the release has %d facts:\n%s", len(before), strings.Join(sets.List(before), "\n"))
	for _, fact := range lost(before, after) {
		t.Errorf("no longer true: %s", fact)
	}
}

// expectLost is for the checkers' own tests: a change must lose exactly these facts.
func expectLost(t *testing.T, before, after facts, want ...string) {
	t.Helper()
	slices.Sort(want)
	if got := lost(before, after); !slices.Equal(got, want) {
		t.Errorf("the check finds %q, want %q", got, want)
	}
}
