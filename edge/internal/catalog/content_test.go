package catalog

import (
	"testing"
	"time"

	"github.com/metarelay/metarelay/internal/bubble"
)

func TestAgeIsNeverRoundedDown(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		for age, want := range map[time.Duration]time.Duration{
			0: 0, time.Nanosecond: time.Second, 400 * time.Millisecond: time.Second, time.Second: time.Second, 61100 * time.Millisecond: 62 * time.Second,
		} {
			if got := Since(time.Now().Add(-age)); got != want {
				t.Errorf("an age of %s is told as %s", age, got)
			}
		}
	})
}
