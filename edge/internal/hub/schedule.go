package hub

import (
	"math/rand/v2"
	"time"
)

const (
	// Rounds begin between firstPause and maxPause apart, less a random part of up to half.
	firstPause = 250 * time.Millisecond
	maxPause   = 14 * time.Second
	// steady is how long a connection must last for the pauses to start short again.
	steady = time.Second
)

// schedule says which address to try next, and when. A round tries each address once, without a pause.
type schedule struct {
	addresses, turn, failures int
	pause                     time.Duration
}

func newSchedule(addresses int) *schedule { return &schedule{addresses: addresses, pause: firstPause} }

// afterFailure returns the zero time while the round goes on.
func (s *schedule) afterFailure(began time.Time) time.Time {
	s.turn = (s.turn + 1) % s.addresses
	if s.failures++; s.failures < s.addresses {
		return time.Time{}
	}
	return s.nextRound(began)
}

func (s *schedule) afterLink(began, connected, lost time.Time) time.Time {
	if lost.Sub(connected) > steady {
		s.pause, began = firstPause, lost
	}
	return s.nextRound(began)
}

func (s *schedule) nextRound(from time.Time) time.Time {
	next := from.Add(s.pause - rand.N(s.pause/2)) //nolint:gosec // jitter
	s.failures, s.pause = 0, min(2*s.pause, maxPause)
	return next
}
