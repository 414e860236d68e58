package rollout

import (
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/fleet"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

var now = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)

// fleetOf has the nodes a, b and so on. Each is described by its pod's revision, or "none", and by any of some words.
func fleetOf(budget int, nodes ...string) state {
	s := state{
		set:       daemonSet{nodes: len(nodes), maxUnavailable: budget, minReady: 10 * time.Second},
		revisions: map[string]int64{"old": 1, "new": 2}, pods: map[summary.Key]pod{}, nodes: map[string]fleet.Node{},
	}
	for i, words := range nodes {
		name, has := string(rune('a'+i)), func(word string) bool { return strings.Contains(words, word) }
		s.nodes[name] = fleet.Node{Reachable: !has("offline")}
		p := pod{node: name, hash: strings.Fields(words)[0], ready: !has("unready"), deleted: has("deleted"), readyAt: now.Add(-time.Hour)}
		if has("fresh") {
			p.readyAt = now.Add(-4 * time.Second)
		}
		if p.hash != "none" {
			s.pods[summary.Key{Name: name}] = p
		}
	}
	return s
}

func TestPlanPassesOfflineNodesAndStopsAtABadRelease(t *testing.T) {
	for name, c := range map[string]struct {
		state state
		want  string
		wait  time.Duration
	}{
		"one at a time":               {fleetOf(1, "new", "old", "old"), "b", 0},
		"a larger budget":             {fleetOf(3, "new unready", "old", "old", "old"), "bc", 0},
		"offline nodes":               {fleetOf(1, "old unready offline", "new unready offline", "old deleted offline", "old"), "d", 0},
		"a bad release":               {fleetOf(1, "new unready", "old", "old unready"), "", 0},
		"its fix":                     {fleetOf(1, "old", "old unready"), "b", 0},
		"a pod that is stopping":      {fleetOf(1, "old deleted", "old"), "", 0},
		"a pod that was not made":     {fleetOf(1, "none", "old"), "", 0},
		"a pod that has just started": {fleetOf(1, "new fresh", "old"), "", 6 * time.Second},
		"a revision yet to be seen":   {fleetOf(1, "newer", "new"), "", 0},
	} {
		replace, next := c.state.plan(now)
		got := ""
		for _, key := range replace {
			got += key.Name
		}
		if got != c.want || next.IsZero() != (c.wait == 0) || c.wait > 0 && next.Sub(now) != c.wait {
			t.Errorf("%s: replaces %q and looks again at %v, want %q and %v later", name, got, next, c.want, c.wait)
		}
	}
}
