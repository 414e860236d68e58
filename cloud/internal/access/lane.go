package access

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// atOnce is how many checks of one kind run together.
	atOnce = 8
	// A check that takes longer than slowAfter gives up its place, so that one slow webhook holds up no other check.
	// That bounds the slow ones too: each place lets go of one for each slowAfter, and each ends by reviewTimeout.
	slowAfter = 500 * time.Millisecond
	// planEvery is how often the checks that are due are looked for.
	planEvery = 250 * time.Millisecond
)

// lane runs checks, a few at a time.
type lane struct {
	places  *semaphore.Weighted
	running sync.WaitGroup
}

func newLane(places int64) *lane { return &lane{places: semaphore.NewWeighted(places)} }

// start waits for a place, and runs the check in the background unless ctx has ended.
func (l *lane) start(ctx context.Context, check func()) {
	if l.places.Acquire(ctx, 1) != nil {
		return
	}
	leave := sync.OnceFunc(func() { l.places.Release(1) })
	slow := time.AfterFunc(slowAfter, leave)
	l.running.Go(func() {
		defer leave()
		defer slow.Stop()
		check()
	})
}

func (l *lane) wait() { l.running.Wait() }
