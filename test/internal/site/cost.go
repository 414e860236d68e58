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
