package hub

import (
	"slices"
	"testing"
	"time"
)

func TestAttemptsBackOffWithJitterAndStartSoonAfterADrop(t *testing.T) {
	now := time.Now()
	for addresses := 1; addresses <= 3; addresses++ {
		plan, pauses := newSchedule(addresses), []time.Duration{}
		for attempt := range 40 * addresses {
			if plan.turn != attempt%addresses {
				t.Fatalf("attempt %d goes to address %d of %d", attempt, plan.turn, addresses)
			}
			if next := plan.afterFailure(now); !next.IsZero() {
				pauses = append(pauses, next.Sub(now))
			}
		}
		late := slices.Compact(slices.Sorted(slices.Values(pauses[10:])))
		if len(pauses) != 40 || pauses[0] > time.Second || late[0] < 5*time.Second || slices.Max(pauses) > 15*time.Second || len(late) < 20 {
			t.Errorf("with %d addresses, the pauses are %v", addresses, pauses)
		}
		if pause := plan.afterLink(now, now, now.Add(time.Millisecond)).Sub(now); pause < 5*time.Second {
			t.Errorf("a link that ends at once is tried again after %s", pause)
		}
		if pause := plan.afterLink(now, now, now.Add(time.Minute)).Sub(now.Add(time.Minute)); pause > time.Second {
			t.Errorf("a steady link is tried again after %s", pause)
		}
	}
}
