package dynamiccontroller

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A new subscriber gives a resource in trouble retryWait for another try.
	retryWait = time.Second
	// It sits out shortThrottle, which is what the apiserver asks for while its cache of a new CRD fills.
	shortThrottle = 2500 * time.Millisecond
	// A new view that is too large for a list of its own waits up to largeWait. Forwarding it would take about as long, and cost the link twice.
	largeWait = 45 * time.Second
)

// stall is what has been done for a node that waits.
type stall struct {
	seeded, lacksBodies bool
	told                protocol.Unsynced
	// The next list for a poll is not before relistAt. relistPause is how long that is after the last.
	relistAt    time.Time
	relistPause time.Duration
}

// forget is for when a snapshot begins, which ends the node's Unsynced.
func (s *stall) forget() { s.told = protocol.Unsynced{} }

// awaitHandler returns the resource's handler once that is current. Meanwhile it gives the node what it can.
func (s *subscription) awaitHandler(ctx context.Context) (*CommonResourceEventHandler, error) {
	now := s.slot.status.Load()
	if now.trouble != nil && (now.trouble.cause == failing || now.trouble.cause == forbidden || now.trouble.cause == unreachable) {
		signal(s.slot.joined)
		now = s.awaitChange(ctx, now, retryWait)
	}
	began, quietUntil := time.Now(), time.Time{}
	for ctx.Err() == nil {
		if now.ready != nil || now.gone != nil {
			return now.ready, now.gone
		}
		t, wait := now.trouble, seedAfter-time.Since(began)
		if s.needsSeed() && (t == nil && wait <= 0 || t != nil && (t.cause == slow || t.cause == failing)) {
			if errors.Is(s.seed(ctx), errLarge) {
				quietUntil = began.Add(largeWait)
			}
			now = s.slot.status.Load()
			continue
		}
		if t == nil && s.stall.seeded && s.position.version != 0 {
			t = &trouble{cause: slow, resource: s.selector.GVR().GroupResource().String(), since: began}
		}
		switch {
		case t == nil || t.cause == slow && !s.request.Patient:
		case t.cause == slow && time.Now().Before(quietUntil):
			wait = time.Until(quietUntil)
		case t.cause == throttled && time.Since(t.since)+s.slot.collection.ThrottledFor() < shortThrottle:
			wait = shortThrottle - time.Since(t.since)
		default:
			wait = time.Until(t.since.Add(t.brief))
			if err := s.tell(t); err != nil {
				return nil, err
			}
			if wait <= 0 && t.sparesLists() {
				now = s.relistWhenPolled(ctx, now)
				continue
			}
		}
		now = s.awaitChange(ctx, now, wait)
	}
	return nil, ctx.Err()
}

// awaitChange returns the next status or, if the limit is positive and passes first, the same.
func (s *subscription) awaitChange(ctx context.Context, from *status, limit time.Duration) *status {
	var over <-chan time.Time
	if limit > 0 {
		over = time.After(limit)
	}
	select {
	case <-from.replaced:
	case <-over:
	case <-ctx.Done():
	}
	return s.slot.status.Load()
}

// tell returns a refusal for a node that cannot wait.
func (s *subscription) tell(t *trouble) error {
	if !s.request.Patient || t.confined() {
		return t.refusal()
	}
	notice := protocol.Unsynced{Cause: t.refusal().Error(), Brief: time.Since(t.since) < t.brief}
	if notice != s.stall.told {
		s.stream.Send(&notice)
	}
	s.stall.told = notice
	// The node forwards reads from now on, and its first state must not be older than their answers.
	s.present = s.present || s.position.version == 0
	return nil
}
