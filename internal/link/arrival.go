package link

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// Traffic of under quietRate bytes a second, in bursts of under quietBurst, leaves no backlog on any usable link.
	quietRate, quietBurst = 500, 2 << 10
	heldUpAfter           = protocol.HeartbeatInterval + 2*time.Second
	// askEvery spaces the questions on a busy link.
	askEvery = 5 * time.Second
	// namedDelays is how many streams an answer names. The others share one figure.
	namedDelays = 64
)

// arrival knows how far behind the peer's queue a receiver is. A packet on a quiet link
// shows that nothing waits. On a busy one the receiver asks, and the answer comes behind
// all that is in flight, with the streams whose frames are still queued.
type arrival struct {
	// all holds for every stream that is not in delayed.
	all     time.Time
	delayed map[uint64]time.Time

	// told says that the peer answers. An older one is taken to have no backlog.
	told    bool
	askedAt time.Time

	// burst is the bytes received lately, which drain at quietRate.
	burst   float64
	burstAt time.Time
}

func (a *arrival) of(stream uint64) time.Time {
	if at, delayed := a.delayed[stream]; delayed {
		return at
	}
	return a.all
}

// onPacket says whether to ask.
func (a *arrival) onPacket(size int, now time.Time) (ask bool) {
	left := max(a.burst-quietRate*now.Sub(a.burstAt).Seconds(), 0)
	// The peer is never silent for so long. This packet was held up, or the receiver was.
	if !a.burstAt.IsZero() && now.Sub(a.burstAt) > heldUpAfter {
		left = 2 * quietBurst
	}
	a.burst, a.burstAt = min(left+float64(size), 2*quietBurst), now
	if a.burst < quietBurst || !a.told {
		a.all, a.delayed = now, nil
		return false
	}
	if !a.askedAt.IsZero() || now.Sub(a.all) < askEvery {
		return false
	}
	a.askedAt = now
	return true
}

// onDelays reads pairs of a stream and its delay in seconds. Stream 0 stands for all that are not named.
func (a *arrival) onDelays(pairs []byte) error {
	askedAt := a.askedAt
	a.told, a.askedAt = true, time.Time{}
	if askedAt.Before(a.all) {
		return nil
	}
	a.all, a.delayed = askedAt, map[uint64]time.Time{}
	for len(pairs) > 0 {
		stream, n := binary.Uvarint(pairs)
		if n <= 0 {
			return errBadPacket
		}
		seconds, m := binary.Uvarint(pairs[n:])
		if m <= 0 || len(a.delayed) > namedDelays {
			return errBadPacket
		}
		pairs = pairs[n+m:]
		at := askedAt.Add(-time.Duration(min(seconds, 1<<30)) * time.Second) //nolint:gosec // bounded right here
		if stream == controlStream {
			a.all = at
		} else {
			a.delayed[stream] = at
		}
	}
	return nil
}

// appendDelays writes what onDelays reads.
func (q *sendQueue) appendDelays(to []byte, now time.Time) []byte {
	delay := func(l *lane) uint64 { return uint64(now.Sub(l.frames[0].since).Seconds()) }
	delayed := slices.DeleteFunc(slices.Clone(q.turns), func(l *lane) bool { return delay(l) == 0 })
	slices.SortFunc(delayed, func(a, b *lane) int { return cmp.Compare(delay(b), delay(a)) })
	for i, l := range delayed {
		if i == namedDelays {
			return binary.AppendUvarint(append(to, controlStream), delay(l))
		}
		to = binary.AppendUvarint(binary.AppendUvarint(to, l.stream), delay(l))
	}
	return to
}
