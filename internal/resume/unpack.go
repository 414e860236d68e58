package resume

import (
	"crypto/hmac"
	"errors"
	"fmt"
	"slices"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var errMalformed = errors.New("the columns of a Resume do not fit its entries")

// Unpack returns the openings. sign returns the signature that the cloud would give a grant's body for this node.
//
// A grant gets that signature only if the node has shown that it knows those of all the pattern's grants. Otherwise it gets one that is not valid.
func Unpack(r *protocol.Resume, sign func(body []byte) []byte) ([]Opening, error) {
	u := unpacker{rest: *r, sign: sign, signatures: signatures{}, grants: map[uint32][][]byte{}, sizes: map[protocol.Frame]int{}}
	for _, index := range r.Entries {
		if int64(index) >= int64(len(r.Patterns)) {
			return nil, errMalformed
		}
		u.next(index, &r.Patterns[index])
		if u.short {
			return nil, errMalformed
		}
		// The openings can be far larger than the frame.
		if len(u.openings) > protocol.MaxStreams || u.bytes > protocol.MaxUpstream {
			return nil, fmt.Errorf("the openings of a Resume are %w", protocol.ErrTooLarge)
		}
	}
	for index, grants := range u.grants {
		if hmac.Equal(u.signatures.sum(index), r.Patterns[index].Signatures) {
			continue
		}
		for _, grant := range grants {
			clear(grant[:signatureSize])
		}
	}
	return u.openings, nil
}

type unpacker struct {
	// rest has what is left of the columns. short says that one has run out.
	rest  protocol.Resume
	short bool
	last  counters

	sign       func(body []byte) []byte
	signatures signatures
	// grants has those that were signed, for each pattern's index.
	grants map[uint32][][]byte

	openings []Opening
	bytes    int
	// sizes has those of the patterns' frames.
	sizes map[protocol.Frame]int
}

func take[Column ~[]T, T any](u *unpacker, column *Column) (first T) {
	if len(*column) == 0 {
		u.short = true
		return first
	}
	first, *column = (*column)[0], (*column)[1:]
	return first
}

// advance undoes step.
func (u *unpacker) advance(counter *uint64, column *[]int64) uint64 {
	*counter += uint64(take(u, column)) //nolint:gosec // it wraps back
	return *counter
}

func (u *unpacker) next(index uint32, pattern *protocol.Pattern) {
	grant := pattern.Grant
	if pattern.Subscribe != nil {
		s := *pattern.Subscribe
		s.Scope.Fields = take(u, &u.rest.Fields)
		s.Version = u.advance(&u.last.version, &u.rest.Versions)
		s.Floor = s.Version + u.advance(&u.last.floor, &u.rest.Floors)
		s.Digest, s.Abridged = protocol.Digest{take(u, &u.rest.Hashes)}, true
		if len(pattern.GrantTail) > 0 {
			grant = u.signed(index, slices.Concat(grant, []byte(s.Scope.Fields), pattern.GrantTail))
		}
		s.Grant = grant
		u.add(Opening{u.advance(&u.last.subscribe, &u.rest.Subscribes), &s, u.sizeOf(pattern.Subscribe) + len(grant) + len(s.Scope.Fields)})
	}
	if pattern.Hold != nil {
		hold := *pattern.Hold
		hold.Grant = grant
		u.add(Opening{u.advance(&u.last.hold, &u.rest.Holds), &hold, u.sizeOf(pattern.Hold) + len(grant)})
	}
}

func (u *unpacker) signed(index uint32, body []byte) (grant []byte) {
	grant = slices.Concat(u.sign(body), body)
	u.signatures[index] = append(u.signatures[index], grant[:signatureSize]...)
	u.grants[index] = append(u.grants[index], grant)
	return grant
}

func (u *unpacker) sizeOf(frame protocol.Frame) int {
	if u.sizes[frame] == 0 {
		u.sizes[frame] = protocol.Encode(frame).Size()
	}
	return u.sizes[frame]
}

func (u *unpacker) add(o Opening) {
	u.openings = append(u.openings, o)
	u.bytes += o.Size
}
