package resume

import (
	"errors"
	"slices"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var errMalformed = errors.New("the columns of a Resume do not fit its entries")

// Unpack passes each opening on, until open fails. They can be far larger than the frame, so open must bound them.
func Unpack(r *protocol.Resume, open func(Opening) error) error {
	u := unpacker{rest: *r}
	for _, index := range r.Entries {
		if int64(index) >= int64(len(r.Patterns)) {
			return errMalformed
		}
		openings := u.next(&r.Patterns[index])
		if u.short {
			return errMalformed
		}
		for _, o := range openings {
			if err := open(o); err != nil {
				return err
			}
		}
	}
	return nil
}

type unpacker struct {
	// rest has what is left of the columns. short says that one has run out.
	rest  protocol.Resume
	short bool
	last  counters
}

func take[Column ~[]T, T any](u *unpacker, column *Column, count int) Column {
	if len(*column) < count {
		u.short = true
		return make(Column, count)
	}
	taken := (*column)[:count]
	*column = (*column)[count:]
	return taken
}

// advance undoes step.
func (u *unpacker) advance(counter *uint64, column *[]int64) uint64 {
	*counter += uint64(take(u, column, 1)[0]) //nolint:gosec // it wraps back
	return *counter
}

func (u *unpacker) next(pattern *protocol.Pattern) (openings []Opening) {
	grant := pattern.Grant
	if pattern.Subscribe != nil {
		s := *pattern.Subscribe
		s.Scope.Fields = take(u, &u.rest.Fields, 1)[0]
		s.Version = u.advance(&u.last.version, &u.rest.Versions)
		s.Floor = s.Version + u.advance(&u.last.floor, &u.rest.Floors)
		s.Digest, s.Abridged = protocol.Digest{take(u, &u.rest.Hashes, 1)[0]}, true
		if len(pattern.GrantTail) > 0 {
			grant = slices.Concat(take(u, &u.rest.GrantHeads, grantHead), grant, []byte(s.Scope.Fields), pattern.GrantTail)
		}
		s.Grant = grant
		openings = append(openings, Opening{u.advance(&u.last.subscribe, &u.rest.Subscribes), &s})
	}
	if pattern.Hold != nil {
		hold := *pattern.Hold
		hold.Grant = grant
		openings = append(openings, Opening{u.advance(&u.last.hold, &u.rest.Holds), &hold})
	}
	return openings
}
