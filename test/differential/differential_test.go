package differential

import (
	"flag"
	"fmt"
	"testing"
)

var (
	seed     = flag.Uint64("seed", 1, "seed of the policies and the requests")
	requests = flag.Int("requests", 2*requestsPerRound, "how many requests to make through an edge, rounded up to whole rounds")
)

// A round's policy and requests depend on nothing but the seed and its number, so -run can pick one out.
func TestEdgeGivesEachCallerWhatTheApiserverDoesAndNoMore(t *testing.T) {
	systems := startSystems(t)
	total := tally{}
	for i := 0; i*requestsPerRound < *requests; i++ {
		s := systems[i%len(systems)]
		t.Run(fmt.Sprint("round-", i+1), func(t *testing.T) { newRound(s.in(t), i+1, total).run() })
	}
	for _, p := range phases {
		t.Logf("-seed=%d, %s: %s", *seed, p, total[p])
		if err := total[p].enough(); err != nil {
			t.Errorf("-seed=%d proves too little %s: %v", *seed, p, err)
		}
	}
}
