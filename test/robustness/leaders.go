// Package robustness runs a seeded workload through the real programs under seeded
// faults, and has package promise check what clients saw against the apiserver's own account.
package robustness

import (
	"fmt"
	"slices"
	"time"
)

// Term is a time in which a replica ran the jobs that must run once.
type Term struct {
	Replica    string
	Start, End time.Time
}

// OneLeader checks that no two terms overlap.
func OneLeader(terms []Term) error {
	terms = slices.SortedFunc(slices.Values(terms), func(a, b Term) int { return a.Start.Compare(b.Start) })
	for i := 1; i < len(terms); i++ {
		if terms[i].Start.Before(terms[i-1].End) {
			return fmt.Errorf("two replicas led at once: %v and %v", terms[i-1], terms[i])
		}
	}
	return nil
}
