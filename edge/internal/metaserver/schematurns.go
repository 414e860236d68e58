package metaserver

import (
	"context"
	"sync/atomic"
	"time"
)

const (
	// schemasAtOnce OpenAPI documents, of some megabytes each, may be in memory.
	schemasAtOnce = 2
	// slowClient is how long a client may take over one before others stop waiting for it.
	slowClient = 3 * time.Second
)

// schemaTurns bounds the OpenAPI documents in memory. A read without a turn is forwarded, and so
// is not there offline. That is why reads wait for a slow link, though not for slow clients.
type schemaTurns struct {
	taken chan struct{}
	// slow counts the turns that slow clients hold.
	slow atomic.Int32
}

func newSchemaTurns() *schemaTurns { return &schemaTurns{taken: make(chan struct{}, schemasAtOnce)} }

// take says whether it got a turn, which must then be given back.
func (s *schemaTurns) take(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, fetchWait)
	defer cancel()
	look := time.NewTicker(slowClient / 10)
	defer look.Stop()
	for s.slow.Load() < schemasAtOnce {
		select {
		case s.taken <- struct{}{}:
			return true
		case <-ctx.Done():
			return false
		case <-look.C:
		}
	}
	return false
}

func (s *schemaTurns) giveBack() { <-s.taken }

// send runs the part of a turn that waits for the client.
func (s *schemaTurns) send(respond func()) {
	late := time.AfterFunc(slowClient, func() { s.slow.Add(1) })
	respond()
	if !late.Stop() {
		s.slow.Add(-1)
	}
}
