package store

import (
	"errors"
	"fmt"
	"sync/atomic"
)

const (
	// Besides the bodies, the budget counts this for each view, and for each further view that holds a body.
	viewOverhead, memberOverhead = 1 << 10, 256
	// The last sixteenth of the budget is for views of at most half that size, so that no large view can starve them.
	reserveShare, smallShare = 16, 32
)

// ErrOverBudget marks a Shortage.
var ErrOverBudget = errors.New("the view does not fit the node's --disk-budget")

// Shortage is the error of a write that the budget has no room for.
type Shortage struct{ Bytes, Budget int64 }

func (s *Shortage) Error() string {
	return fmt.Sprintf("%v: %d bytes more than its %d are needed", ErrOverBudget, s.Bytes, s.Budget)
}

func (s *Shortage) Unwrap() error { return ErrOverBudget }

// space is the only check of the disk budget. Its counts change while the disk's writing is held.
type space struct {
	budget int64
	// small is the JSON of the small views, and reserved what catch-ups have been promised.
	views, members, small, reserved atomic.Int64
	excess                          atomic.Int64
}

// count adds a view's content to the counts, or with sign -1 takes it away.
func (s *space) count(c *Content, sign int64) {
	if c.Version == 0 {
		return
	}
	s.views.Add(sign)
	s.excess.Add(sign * excessOf(c))
	s.members.Add(sign * int64(c.Objects))
	if s.isSmall(c.Bytes) {
		s.small.Add(sign * c.Bytes)
	}
}

// excessOf is what unusually long labels and selectors take beyond the overheads.
func excessOf(c *Content) int64 {
	if c.Version == 0 {
		return 0
	}
	selectors := int64(len(c.Scope.Labels) + len(c.Scope.Fields))
	return max(c.Index-2*memberOverhead*int64(c.Objects), 0) + max(selectors-viewOverhead/4, 0)
}

func (s *space) isSmall(bytes int64) bool { return bytes <= s.budget/smallShare }

// claim is a view's wish for room.
type claim struct {
	// size is the JSON that the view will have.
	size int64
	// views, members and excess are how much more there will be, and bytes what is needed besides the totals.
	views, members, excess, bytes int64
}

func (s *space) used(t totals, c claim) int64 {
	shared := max(s.members.Load()+c.members-t.bodies, 0)
	return t.bytes + c.bytes + s.excess.Load() + c.excess + (s.views.Load()+c.views)*viewOverhead + shared*memberOverhead
}

// check returns a Shortage unless the totals and the claim fit.
func (s *space) check(t totals, c claim) error {
	limit := s.budget - s.reserved.Load()
	if !s.isSmall(c.size) {
		limit -= max(s.budget/reserveShare-s.small.Load(), 0)
	}
	if over := s.used(t, c) - limit; over > 0 {
		return &Shortage{Bytes: over, Budget: s.budget}
	}
	return nil
}
