package dynamiccontroller

import (
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// A chunk is cut to travel as about chunkTarget bytes, so that a link that
	// drops every few seconds still gets whole chunks through.
	chunkTarget = 16 << 10
	firstChunk  = 64 << 10
	maxChunk    = 1 << 20

	// An offer's cost is found by encoding chunks until they have exactCost bytes. That is done for up to
	// maxWeighed of JSON. A larger offer goes by sizes alone, so that no body is fetched for a node that declines.
	exactCost, maxWeighed = 256 << 10, 8 << 20
)

// chunker cuts bodies into frames.
type chunker struct {
	bodies []body
	// size is the JSON that the next chunk may hold, and left that of all bodies.
	size, left int
	// ahead are frames that were made for an offer.
	ahead []protocol.Encoded
}

func newChunker(bodies []body) *chunker {
	c := &chunker{bodies: bodies, size: firstChunk}
	for _, b := range bodies {
		c.left += b.size
	}
	return c
}

func (c *chunker) cut() protocol.Encoded {
	chunk, size := &protocol.Chunk{}, 0
	for len(c.bodies) > 0 && (size == 0 || size+c.bodies[0].size <= c.size) {
		chunk.Objects = append(chunk.Objects, c.bodies[0].json)
		size += c.bodies[0].size
		c.bodies = c.bodies[1:]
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
	case len(c.bodies) > 0:
		frame = c.cut()
	}
	return frame
}

//nolint:gosec // counts and sizes
func (c *chunker) offer(total int) *protocol.Offer {
	objects, bytes, cost := len(c.bodies), c.left, 0
	for len(c.bodies) > 0 && cost < exactCost && bytes <= maxWeighed {
		frame := c.cut()
		c.ahead = append(c.ahead, frame)
		cost += len(frame)
	}
	return &protocol.Offer{Objects: uint64(objects), Bytes: uint64(bytes), Cost: uint64(cost + c.left), Total: uint64(total)}
}
