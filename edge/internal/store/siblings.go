package store

import (
	"slices"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxCompacted is the largest body that the cache keeps as a delta, or as a base.
	maxCompacted = 16 << 10
	// After patience objects that were unlike the one before, only one in tryEvery is compared.
	patience, tryEvery = 8, 16
)

// siblings follows what comes into the cache in one encoding.
type siblings struct {
	// last is the newest item that is whole, or nil.
	last *cached
	// unlike counts the objects that wanted a base since one had a delta.
	unlike int
}

// next returns the base for the next object, or nil.
func (s *siblings) next() *cached {
	s.unlike++
	if s.unlike > patience && s.unlike%tryEvery != 0 {
		return nil
	}
	return s.last
}

func (s *siblings) note(item *cached) {
	if item.base != nil {
		s.unlike = 0
	} else if len(item.bytes) <= maxCompacted {
		s.last = item
	}
}

func (s *siblings) forget(item *cached) {
	if s.last == item {
		s.last = nil
	}
}

// compact returns the item for a body: a delta if there is a base, and that saves three quarters.
func compact(body []byte, base *cached) *cached {
	if base == nil {
		return &cached{bytes: body}
	}
	delta := protocol.Diff(base.bytes, body)
	if len(delta) > len(body)/4 {
		return &cached{bytes: body}
	}
	return &cached{bytes: slices.Clone(delta), base: base}
}

// Room is memory for one body at a time. It spares a list an allocation for each.
type Room struct{ bytes []byte }

// apply takes new memory if the room is nil.
func (r *Room) apply(base, delta []byte) []byte {
	if r == nil {
		r = &Room{}
	}
	r.bytes, _ = protocol.AppendApplied(r.bytes[:0], base, delta) // compact has made the delta
	return r.bytes
}
