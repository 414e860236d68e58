package limit

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// Turns is Slots for which clients wait. One that has all its own holds no other client up.
type Turns struct {
	// Fixed.
	each int64
	all  *semaphore.Weighted

	mu       sync.Mutex
	byClient map[string]*clientTurns
}

type clientTurns struct {
	own *semaphore.Weighted
	// users counts those who have a turn or wait for one.
	users int
}

// NewTurns returns so many turns in all, and for each client.
func NewTurns(inAll, each int64) *Turns {
	return &Turns{each: each, all: semaphore.NewWeighted(inAll), byClient: map[string]*clientTurns{}}
}

// Take waits for a turn, which lasts until release is called.
func (t *Turns) Take(ctx context.Context, client string) (release func(), err error) {
	own := t.enter(client)
	if err := own.Acquire(ctx, 1); err != nil {
		t.leave(client)
		return nil, err
	}
	if err := t.all.Acquire(ctx, 1); err != nil {
		own.Release(1)
		t.leave(client)
		return nil, err
	}
	return func() {
		t.all.Release(1)
		own.Release(1)
		t.leave(client)
	}, nil
}

func (t *Turns) enter(client string) *semaphore.Weighted {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byClient[client] == nil {
		t.byClient[client] = &clientTurns{own: semaphore.NewWeighted(t.each)}
	}
	t.byClient[client].users++
	return t.byClient[client].own
}

func (t *Turns) leave(client string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byClient[client].users--
	if t.byClient[client].users == 0 {
		delete(t.byClient, client)
	}
}
