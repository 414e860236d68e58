package flow

import "sync"

// share is the part of what is left that a window may take at a time. So the first windows
// get all that they ask for, and those after them less, rather than nothing.
const share = 16

// Budget bounds the bytes by which windows have grown, in all and for each client.
type Budget struct {
	// Fixed.
	inAll, each int

	mu       sync.Mutex
	total    int
	byClient map[string]int
}

// NewBudget returns one of which nothing is taken.
func NewBudget(inAll, each int) *Budget {
	return &Budget{inAll: inAll, each: each, byClient: map[string]int{}}
}

func (b *Budget) take(client string, wanted int) (got int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	got = min(wanted, (b.inAll-b.total)/share, (b.each-b.byClient[client])/share)
	if got <= 0 {
		return 0
	}
	b.total += got
	b.byClient[client] += got
	return got
}

func (b *Budget) give(client string, bytes int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.total -= bytes
	b.byClient[client] -= bytes
	if b.byClient[client] == 0 {
		delete(b.byClient, client)
	}
}
