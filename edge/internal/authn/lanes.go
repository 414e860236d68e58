package authn

import (
	"context"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/internal/limit"
)

const (
	maxReviews, maxReviewsEach = 512, 256
	// So many strangers wait for their turn, and so many of their reviews and requests are on the link. A large one counts as several.
	maxStrangers, strangersAtOnce = 512, 16
	strangerBytes                 = 4 << 10
)

// lanes keeps strangers from delaying the callers that something speaks for.
type lanes struct {
	known, strangers *limit.Slots
	onLink           *semaphore.Weighted
}

func newLanes() *lanes {
	return &lanes{
		known:     limit.NewSlots("reviews under way", maxReviews, "", maxReviewsEach, ""),
		strangers: limit.NewSlots("requests with unknown tokens waiting", maxStrangers, "", maxStrangers+1, ""),
		onLink:    semaphore.NewWeighted(strangersAtOnce),
	}
}

// enter waits for a review's turn. asker is "" for a stranger.
func (l *lanes) enter(ctx context.Context, asker string, bytes int) (leave func(), err error) {
	if asker != "" {
		return l.known.Take(asker)
	}
	release, err := l.strangers.Take("")
	if err != nil {
		return nil, err
	}
	weight := int64(min(1+bytes/strangerBytes, strangersAtOnce))
	if err := l.onLink.Acquire(ctx, weight); err != nil {
		release()
		return nil, err
	}
	return func() {
		l.onLink.Release(weight)
		release()
	}, nil
}
