package reconcile

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"github.com/metarelay/metarelay/cloud/internal/summary"
	"github.com/metarelay/metarelay/internal/bubble"
)

func TestObjectThatKeepsFailingIsTriedRarelyAndHoldsUpNoOther(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		var refusals atomic.Int32
		var mended atomic.Bool
		began, changed := time.Now(), summary.NewSignal()
		Loop{
			Pace: rate.NewLimiter(10, 1), Changed: changed,
			Look: func() Findings {
				found := Findings{Wrong: []summary.Key{{Name: "refused"}}, Next: time.Now().Add(time.Second), Finished: time.Since(began) > time.Hour}
				if time.Since(began) > time.Hour-time.Minute && !mended.Load() {
					found.Wrong = append(found.Wrong, summary.Key{Name: "late"})
				}
				return found
			},
			Mend: func(_ context.Context, key summary.Key) error {
				if key.Name == "late" {
					mended.Store(true)
					return nil
				}
				refusals.Add(1)
				return errors.New("a webhook says no")
			},
		}.Run(t.Context())
		if tries := refusals.Load(); tries < 12 || tries > 30 || !mended.Load() {
			t.Errorf("an hour had %d tries, and the other object was mended: %v", tries, mended.Load())
		}
	})
}
