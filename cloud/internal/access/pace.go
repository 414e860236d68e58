package access

import (
	"context"

	"golang.org/x/time/rate"

	"github.com/metarelay/metarelay/internal/limit"
)

// A node's reviews, per second and at once.
const reviewRate, reviewBurst = 50, 500

// pace keeps a node from using up the cloud's calls to the apiserver, and wrong tokens from using up a node's.
type pace struct {
	known, strangers *limit.PerClient
	// allStrangers leaves half of the cloud's calls to others, however many nodes are flooded.
	allStrangers *rate.Limiter
}

func newPace(qps float32) *pace {
	return &pace{
		known: limit.NewPerClient(reviewRate, reviewBurst), strangers: limit.NewPerClient(reviewRate, reviewRate),
		allStrangers: rate.NewLimiter(rate.Limit(qps/2), int(qps/4)+1),
	}
}

func (p *pace) wait(ctx context.Context, node string, stranger bool) error {
	if !stranger {
		return p.known.For(node).Wait(ctx)
	}
	if err := p.strangers.For(node).Wait(ctx); err != nil {
		return err
	}
	return p.allStrangers.Wait(ctx)
}
