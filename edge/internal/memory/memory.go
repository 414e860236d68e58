// Package memory divides --memory-budget among the things that grow with what callers ask for.
package memory

import (
	"context"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// ErrOverBudget means that a view's index does not fit.
var ErrOverBudget = errors.New("the view does not fit the node's --memory-budget")

// Budget is the shares. Their limits add up to the total.
type Budget struct {
	// Indexes is what is known of each view and of each object in a loaded view.
	Indexes *Account
	// Cache is bodies and their encodings. It yields to Indexes.
	Cache *Account
	// Logs is the views' recent changes, and Retired the bodies that only those still name.
	Logs, Retired *Account
	// Sending is large objects that wait for their clients to read them.
	Sending *Account

	sixteenth int64
	working   *semaphore.Weighted
}

// NewBudget divides so many bytes.
func NewBudget(total int64) *Budget {
	sixteenth := total / 16
	return &Budget{
		Indexes: &Account{Limit: 8 * sixteenth}, Cache: &Account{Limit: 5 * sixteenth}, Logs: &Account{Limit: sixteenth},
		Retired: &Account{Limit: 2 * sixteenth}, Sending: &Account{Limit: 2 * sixteenth},
		sixteenth: sixteenth, working: semaphore.NewWeighted(2 * sixteenth),
	}
}

// CacheLimit is what the indexes leave for the cache now, less what the logs have over their share after a burst.
func (b *Budget) CacheLimit() int64 {
	return min(b.Cache.Limit, 9*b.sixteenth-b.Indexes.Used()) - max(b.Logs.Used()-b.Logs.Limit, 0)
}

// Used is what the accounts hold together.
func (b *Budget) Used() int64 {
	return b.Indexes.Used() + b.Cache.Used() + b.Logs.Used() + b.Retired.Used() + b.Sending.Used()
}

// Work waits until there is room to read or convert a large object. What needs more than
// the whole share runs alone. Nothing may wait for a client or the link before done is called.
func (b *Budget) Work(ctx context.Context, bytes int64) (done func(), err error) {
	bytes = min(bytes, 2*b.sixteenth)
	if err := b.working.Acquire(ctx, bytes); err != nil {
		return nil, err
	}
	return func() { b.working.Release(bytes) }, nil
}

// Account counts the use of one share.
type Account struct {
	Limit int64
	used  atomic.Int64
}

// Take counts bytes if that leaves at least spare, and says whether it did.
func (a *Account) Take(bytes, spare int64) bool {
	for {
		used := a.used.Load()
		if used+bytes+spare > a.Limit {
			return false
		}
		if a.used.CompareAndSwap(used, used+bytes) {
			return true
		}
	}
}

// Add counts bytes whatever the limit. A negative number gives them back.
func (a *Account) Add(bytes int64) { a.used.Add(bytes) }

// Used is what is counted.
func (a *Account) Used() int64 { return a.used.Load() }
