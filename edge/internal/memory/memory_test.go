package memory

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/internal/bubble"
)

func TestSharesNeverAddUpToMoreThanTheBudget(t *testing.T) {
	const total, work = 1600, 200
	for b := NewBudget(total); b.Indexes.Take(50, 0); {
		if sum := b.Indexes.Used() + b.CacheLimit() + b.Logs.Limit + b.Retired.Limit + b.Sending.Limit + work; sum > total || b.CacheLimit() <= 0 {
			t.Errorf("with %d for indexes the cache has %d, and all have %d", b.Indexes.Used(), b.CacheLimit(), sum)
		}
	}
}

func TestTakersTogetherLeaveWhatIsToBeSpared(t *testing.T) {
	a := &Account{Limit: 1000}
	var takers sync.WaitGroup
	for range 200 {
		takers.Go(func() { a.Take(10, 100) })
	}
	takers.Wait()
	if a.Used() != 900 || !a.Take(100, 0) || a.Take(1, 0) {
		t.Errorf("%d are used", a.Used())
	}
}

func TestWorkLargerThanItsShareRunsAlone(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		b := NewBudget(1600)
		done, err := b.Work(t.Context(), 1<<30)
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if _, err := b.Work(ctx, 1); err == nil {
			t.Error("other work runs beside it")
		}
		done()
		if _, err := b.Work(t.Context(), 200); err != nil {
			t.Error(err)
		}
	})
}
