package summary

import (
	"context"
	"time"
)

// A look is followed by a rest so many times as long, so that a busy cluster cannot keep a core busy.
const restPerLook, shortestRest, longestRest = 20, 20 * time.Millisecond, 2 * time.Second

// Signal tells one goroutine that something has changed since it last looked.
type Signal struct{ raised chan struct{} }

// NewSignal returns a signal that is not raised.
func NewSignal() *Signal { return &Signal{make(chan struct{}, 1)} }

// Raise never blocks.
func (s *Signal) Raise() {
	select {
	case s.raised <- struct{}{}:
	default:
	}
}

// RaiseAt raises the signal at a time, unless that is zero or cancel is called before.
func (s *Signal) RaiseAt(at time.Time) (cancel func()) {
	if at.IsZero() {
		return func() {}
	}
	timer := time.AfterFunc(time.Until(at), s.Raise)
	return func() { timer.Stop() }
}

// Until calls done now and after changes, until it says yes or ctx ends. It returns the last answer.
func (s *Signal) Until(ctx context.Context, done func() bool) bool {
	for ctx.Err() == nil {
		began := time.Now()
		if done() {
			return true
		}
		select {
		case <-time.After(min(shortestRest+restPerLook*time.Since(began), longestRest)):
		case <-ctx.Done():
		}
		select {
		case <-s.raised:
		case <-ctx.Done():
		}
	}
	return false
}
