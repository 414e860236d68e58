package dynamiccontroller

import (
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A chunk is cut to travel as about chunkTarget bytes, so that a link that
	// drops every few seconds still gets whole chunks through.
	chunkTarget = 16 << 10
	firstChunk  = 64 << 10
	maxChunk    = 1 << 20

	// An offer's cost is found by encoding chunks, until they have exactCost bytes or hold maxWeighed of JSON.
	exactCost, maxWeighed = 256 << 10, 32 << 20
)

// chunker cuts records into frames.
type chunker struct {
	records []*record.Record
	// size is the JSON that the next chunk may hold, and left that of all records.
	size, left int
	// ahead are frames that were made for an offer.
	ahead []protocol.Encoded
}

func newChunker(records []*record.Record) *chunker {
	c := &chunker{records: records, size: firstChunk}
	for _, r := range records {
		c.left += r.Size()
	}
	return c
}

func (c *chunker) cut() protocol.Encoded {
	chunk, size := &protocol.Chunk{}, 0
	for len(c.records) > 0 && (size == 0 || size+c.records[0].Size() <= c.size) {
		chunk.Objects = append(chunk.Objects, c.records[0].JSON)
		size += c.records[0].Size()
		c.records = c.records[1:]
	}
	frame := protocol.Encode(chunk)
	c.size = min(max(size/len(frame), 1)*chunkTarget, maxChunk)
	c.left -= size
	return frame
}

// next returns nil after the last frame.
func (c *chunker) next() (frame protocol.Encoded) {
	switch {
	case len(c.ahead) > 0:
		frame, c.ahead = c.ahead[0], c.ahead[1:]
	case len(c.records) > 0:
		frame = c.cut()
	}
	return frame
}

//nolint:gosec // counts and sizes
func (c *chunker) offer(total int) *protocol.Offer {
	objects, bytes, cost := len(c.records), c.left, 0
	for len(c.records) > 0 && cost < exactCost && bytes-c.left < maxWeighed {
		frame := c.cut()
		c.ahead = append(c.ahead, frame)
		cost += len(frame)
	}
	return &protocol.Offer{Objects: uint64(objects), Bytes: uint64(bytes), Cost: uint64(cost + c.left), Total: uint64(total)}
}

// sendChunks keeps one chunk in the node's queue while it makes the next.
func (s *subscription) sendChunks(records []*record.Record, total int) error {
	chunks := newChunker(records)
	if s.offerFrom != 0 && uint64(chunks.left) >= s.offerFrom { //nolint:gosec // a size
		s.stream.Send(chunks.offer(total))
		if err := s.await(s.accepts); err != nil {
			return err
		}
	}
	var previous chan struct{}
	for frame := chunks.next(); frame != nil; frame = chunks.next() {
		if previous != nil {
			if err := s.await(previous); err != nil {
				return err
			}
		}
		previous = make(chan struct{})
		s.stream.SendEncoded(frame, previous)
	}
	return nil
}

func (s *subscription) await(signalled <-chan struct{}) error {
	select {
	case <-signalled:
		return nil
	case <-s.stream.Context().Done():
		return s.stream.Context().Err()
	}
}
