package differential

import (
	"fmt"
	"net/http"
	"slices"
	"testing"
)

// leastPercent is the share of a phase's requests that each count must reach.
const leastPercent = 10

// counts sums up one phase.
type counts struct {
	requests int
	// allowed and denied are the apiserver's verdicts.
	allowed, denied int
	// served are the edge's answers that have objects, and local those that it did not get from the apiserver.
	served, refused, local int
}

func (c counts) String() string {
	return fmt.Sprintf("of %d requests, the apiserver allowed %d and denied %d; the edge served objects to %d, refused %d, and answered %d from its own data",
		c.requests, c.allowed, c.denied, c.served, c.refused, c.local)
}

// enough checks that a phase has proved something: an edge that refuses or forwards everything leaks nothing.
func (c counts) enough() error {
	if c.requests == 0 || 100*min(c.allowed, c.denied, c.served, c.refused, c.local) < leastPercent*c.requests {
		return fmt.Errorf("each count should be at least %d%%, but %s", leastPercent, c)
	}
	return nil
}

// tally sums up a run.
type tally map[phase]counts

func (all tally) add(p phase, outcomes []outcome, local int) {
	c := all[p]
	c.requests += len(outcomes)
	c.local += local
	for _, o := range outcomes {
		if o.apiserver.Allowed() {
			c.allowed++
		}
		if o.apiserver.Refused() {
			c.denied++
		}
		if len(o.edge.Objects) > 0 {
			c.served++
		}
		if o.edge.Refused() {
			c.refused++
		}
	}
	all[p] = c
}

func TestARunThatProvesNothingFails(t *testing.T) {
	object, empty := Result{Code: http.StatusOK, Objects: []Object{{"red", "a"}}}, Result{Code: http.StatusOK}
	forbidden, unavailable := Result{Code: http.StatusForbidden}, Result{Code: http.StatusServiceUnavailable}
	times := func(count int, edge, apiserver Result) []outcome {
		return slices.Repeat([]outcome{{edge: edge, apiserver: apiserver}}, count)
	}
	served, refused := times(10, object, object), times(10, forbidden, forbidden)
	for name, c := range map[string]struct {
		outcomes []outcome
		local    int
		enough   bool
	}{
		"a mix":                {slices.Concat(served, refused), 10, true},
		"no requests":          {nil, 0, false},
		"nothing denied":       {slices.Concat(served, times(10, forbidden, object)), 10, false},
		"nothing allowed":      {slices.Concat(times(10, object, forbidden), refused), 10, false},
		"only empty answers":   {slices.Concat(times(10, empty, empty), refused), 10, false},
		"data not held":        {slices.Concat(served, times(10, unavailable, forbidden)), 10, false},
		"nearly all forwarded": {slices.Concat(served, refused), 1, false},
	} {
		total := tally{}
		total.add(online, c.outcomes, c.local)
		if err := total[online].enough(); (err == nil) != c.enough {
			t.Errorf("%s: got %v, want enough to be %t", name, err, c.enough)
		}
	}
}
