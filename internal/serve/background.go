package serve

import (
	"context"
	"sync"
)

// Background has goroutines that outlast the request which starts them, until Stop.
type Background struct {
	// Fixed.
	ctx    context.Context
	cancel context.CancelFunc

	// mu keeps a goroutine from starting while Stop waits.
	mu      sync.Mutex
	running sync.WaitGroup
}

// NewBackground returns one with no goroutines.
func NewBackground() *Background {
	b := &Background{}
	b.ctx, b.cancel = context.WithCancel(context.Background())
	return b
}

// Context ends with Stop.
func (b *Background) Context() context.Context { return b.ctx }

// Go starts a goroutine unless Stop has been called, and says whether it did.
func (b *Background) Go(job func()) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ctx.Err() != nil {
		return false
	}
	b.running.Go(job)
	return true
}

// Stop ends the context, and waits for the goroutines.
func (b *Background) Stop() {
	b.mu.Lock()
	b.cancel()
	b.mu.Unlock()
	b.running.Wait()
}
