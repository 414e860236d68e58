package rollout

import (
	"cmp"
	"slices"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

// state is what is known of one DaemonSet at one moment.
type state struct {
	set daemonSet
	// revisions are the set's, by hash. pods are its pods, and nodes the Nodes that those are for.
	revisions map[string]int64
	pods      map[summary.Key]pod
	nodes     map[string]fleet.Node
}

// plan returns the pods to replace now, and when a new pod will have been ready for long enough, if that is still to come.
// A node whose replacement has not become available uses up the budget, so a bad release stops. One that is offline does not, and is left alone.
func (s state) plan(now time.Time) (replace []summary.Key, next time.Time) {
	var newest int64
	for _, revision := range s.revisions {
		newest = max(newest, revision)
	}
	covered, unavailable := map[string]bool{}, map[string]bool{}
	for key, p := range s.pods {
		node, exists := s.nodes[p.node]
		if exists {
			covered[p.node] = true
		}
		// A revision that is not known yet is newer than all that are.
		revision, known := s.revisions[p.hash]
		availableAt := p.readyAt.Add(s.set.minReady)
		switch {
		case !node.Reachable:
		case p.deleted:
			unavailable[p.node] = true
		case known && revision < newest:
			replace = append(replace, key)
		case !p.ready:
			unavailable[p.node] = true
		case s.set.minReady > 0 && now.Before(availableAt):
			unavailable[p.node] = true
			if next.IsZero() || availableAt.Before(next) {
				next = availableAt
			}
		}
	}
	// These are between their old pod and their new one, which the cluster may be refusing.
	bare := max(s.set.nodes-len(covered), 0)
	budget := max(s.set.maxUnavailable-len(unavailable)-bare, 0)
	// Those that are not ready have the least to lose, and may be waiting for this release.
	slices.SortFunc(replace, func(a, b summary.Key) int {
		return cmp.Or(cmp.Compare(s.pods[a].rank(), s.pods[b].rank()), cmp.Compare(s.pods[a].node, s.pods[b].node))
	})
	return replace[:min(len(replace), budget)], next
}

func (p pod) rank() int {
	if p.ready {
		return 1
	}
	return 0
}
