package dynamiccontroller

import (
	"context"
	"errors"
	"time"
)

// A view's scope may be sound while its resource cannot be followed. A list of its own then gives it a state for an outage.

const (
	// A new view that has waited seedAfter for a first list gets a list of its own, if that has at most maxSeed bytes.
	seedAfter, maxSeed = 3 * time.Second, 2 << 20
	// A view's lists are relistPause apart. That doubles while they fail.
	relistPause, longestRelistPause = 10 * time.Second, 5 * time.Minute
)

// needsSeed is false for a node that has a state, since a fleet that reconnects would flood the apiserver.
func (s *subscription) needsSeed() bool {
	return s.request.Patient && s.position.version == 0 && !s.stall.seeded
}

// seed gives the view a first state.
func (s *subscription) seed(ctx context.Context) error {
	s.stall.seeded = true
	return s.listOwn(ctx)
}

// relistWhenPolled serves a node that knows its view to be behind. It returns the resource's status after that, or once that changes.
func (s *subscription) relistWhenPolled(ctx context.Context, from *status) *status {
	if pause := time.Until(s.stall.relistAt); pause > 0 {
		return s.awaitChange(ctx, from, pause)
	}
	select {
	case <-s.polls:
		s.relist(ctx)
	case <-from.replaced:
	case <-ctx.Done():
	}
	return s.slot.status.Load()
}

func (s *subscription) relist(ctx context.Context) {
	pause := relistPause
	if err := s.listOwn(ctx); err != nil && !errors.Is(err, errLarge) {
		pause = min(max(2*s.stall.relistPause, relistPause), longestRelistPause)
		signal(s.polls)
	}
	s.stall.relistPause = pause
	s.stall.relistAt = time.Now().Add(pause)
}

func (s *subscription) listOwn(ctx context.Context) error {
	if err := s.slot.seeding.Acquire(ctx, 1); err != nil {
		return err
	}
	defer s.slot.seeding.Release(1)
	if s.slot.status.Load().ready != nil {
		return nil
	}
	err := s.sendListed(ctx, s.slot.collection, s.selector, maxSeed)
	if err == nil {
		s.stall.forget()
		s.present = false
		s.slot.wants.makeFirm(s.want)
	}
	return err
}
