package site

import (
	"slices"

	"github.com/metarelay/metarelay/test/internal/relay"
)

// UsualCost does some work in rounds, and returns the median of the TCP payload that a round takes on a node's link.
// That leaves out the first time, and whatever else crosses now and then.
func (s *Site) UsualCost(edge *relay.Edge, work func(round int)) int64 {
	costs := make([]int64, 11)
	for round := range costs {
		before := edge.Link.Bytes()
		work(round)
		costs[round] = edge.Link.Bytes() - before
	}
	slices.Sort(costs)
	return costs[len(costs)/2]
}

// ExpectCostWithin is for work that is too slow for UsualCost, and fails only if every try takes more TCP payload than the limit.
// Tests share a cluster, and each CRD that another one makes meanwhile sends 3 kB of discovery down the link.
func (s *Site) ExpectCostWithin(edge *relay.Edge, limit int64, work func()) {
	s.T.Helper()
	costs := make([]int64, 8)
	for try := range costs {
		before := edge.Link.Bytes()
		work()
		costs[try] = edge.Link.Bytes() - before
		if costs[try] <= limit {
			return
		}
	}
	s.T.Errorf("it takes %v B, and should take %d at most", costs, limit)
}
