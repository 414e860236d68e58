package differential

import "testing"

// phase is the state of the edge while requests are made.
type phase string

const (
	online    phase = "online"
	offline   phase = "offline"
	restarted phase = "offline after a restart"
)

// counts sums up the edge's answers in one phase. An answer without objects is neither served nor refused.
type counts struct{ requests, served, refused int }

// tally shows that a run has proved something: an edge that refuses everything leaks nothing.
type tally map[phase]counts

func (all tally) add(p phase, edge Result) {
	c := all[p]
	c.requests++
	if len(edge.Objects) > 0 {
		c.served++
	}
	if edge.Refused() {
		c.refused++
	}
	all[p] = c
}

func (all tally) check(t *testing.T) {
	const leastPercent = 5
	for _, p := range []phase{online, offline, restarted} {
		c := all[p]
		t.Logf("%s: %d requests, %d served with objects, %d refused", p, c.requests, c.served, c.refused)
		if c.requests == 0 || 100*min(c.served, c.refused) < leastPercent*c.requests {
			t.Errorf("seed %d proves too little %s: at least %d%% should be served, and as many refused", *seed, p, leastPercent)
		}
	}
}
