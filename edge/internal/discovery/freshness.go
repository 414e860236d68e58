package discovery

import (
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/uplink"
)

// cloudLag is about the longest that the cloud's polls fail before it says so.
const cloudLag = 15 * time.Second

// state is what is known of the copy on one connection.
type state int

const (
	// unconfirmed lasts until the first refresh has ended, and comes back with an outage.
	unconfirmed state = iota
	// confirmed means that the cloud's notices keep it current.
	confirmed
	// failed means that the cloud cannot say.
	failed
)

// freshness is whether the copy is current, and when it last was.
type freshness struct {
	mu      sync.Mutex
	state   state
	session uint64
	// lapsedAt is when the last confirmation ended.
	lapsedAt time.Time
	moved    chan struct{}
}

func newFreshness(lastOnline time.Time) *freshness {
	return &freshness{lapsedAt: lastOnline, moved: make(chan struct{})}
}

func (f *freshness) on(link uplink.State) state {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !link.Reaches() || link.Session != f.session {
		return unconfirmed
	}
	return f.state
}

// changed is closed by the next move.
func (f *freshness) changed() <-chan struct{} {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.moved
}

// move sets the state on a session. link is the present one.
func (f *freshness) move(to state, session uint64, link uplink.State) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lapsedAt = f.lastCurrent(link)
	f.state, f.session = to, session
	close(f.moved)
	f.moved = make(chan struct{})
}

func (f *freshness) currentAt(link uplink.State) time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.lastCurrent(link)
}

// lastCurrent needs mu held.
func (f *freshness) lastCurrent(link uplink.State) time.Time {
	switch {
	case f.state != confirmed:
		return f.lapsedAt
	case link.Online() && link.Session == f.session:
		return time.Now().Add(-cloudLag)
	}
	return link.Heard
}
