package hub

import (
	"testing"
	"time"
)

func TestOnlyAFloodIsGatheredAndOnlyWhileItLasts(t *testing.T) {
	for _, c := range []struct {
		perSecond, audience int
		want                bool
	}{{300, 40, true}, {100, 5000, true}, {10, 5000, false}, {300, 3, false}, {10_000, 1, false}} {
		f, now := newFlood(), time.Now()
		for i := range 10 * c.perSecond {
			now = now.Add(time.Second / time.Duration(c.perSecond))
			if got := f.gathers(now, c.audience); i > 5*c.perSecond && got != c.want {
				t.Fatalf("%+v: event %d is gathered: %v", c, i, got)
			}
		}
		if f.gathers(now.Add(time.Second), c.audience) {
			t.Errorf("%+v: an event after the flood waits", c)
		}
	}
}
