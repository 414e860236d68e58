package forward

import (
	"bytes"
	"io"
	"net/http"
	"sync"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/channel"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// channelMemory bounds what a replica's channels keep between requests, and channelMemoryEach a node's.
	// A node keeps to half of that by itself.
	channelMemory, channelMemoryEach = 256 << 20, 512 << 10
	// channelOverhead is what one costs besides its history and its token.
	channelOverhead = 1 << 10
)

// channelBudget counts that memory.
type channelBudget struct {
	mu     sync.Mutex
	total  int
	byNode map[string]int
}

// resize changes what a channel holds, and says whether there was room.
func (b *channelBudget) resize(node string, held *int, to int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	by := to - *held
	if by > 0 && (b.total+by > channelMemory || b.byNode[node]+by > channelMemoryEach) {
		return false
	}
	*held = to
	b.total += by
	b.byNode[node] += by
	if b.byNode[node] == 0 {
		delete(b.byNode, node)
	}
	return true
}

// openChannel is one channel. It has a goroutine only during a turn.
type openChannel struct {
	// Fixed.
	forwarder *Forwarder
	stream    *exchange.Stream
	tokenSize int

	// end belongs to the turn that is under way.
	end *channel.Cloud
	// held is under the budget's mutex.
	held int
}

// Channel answers a node's requests on a stream, one after the other.
func (f *Forwarder) Channel(s *exchange.Stream, opening *protocol.Channel) error {
	c := &openChannel{forwarder: f, stream: s, tokenSize: len(opening.Token), end: channel.Accept(opening)}
	s.OnEnd(c.release)
	c.begin(&opening.First)
	return nil
}

func (c *openChannel) release() { c.forwarder.channels.resize(c.stream.Node, &c.held, 0) }

func (c *openChannel) begin(turn *protocol.Turn) {
	c.stream.OnFrame(func(protocol.Frame) {})
	c.stream.Go(func(part *exchange.Stream) error {
		asked, err := c.end.Asked(turn)
		if err != nil {
			return protocol.Unsupported.Because(err.Error())
		}
		return c.forwarder.forward(part, asked, c.answer)
	})
}

// answer implements shortcut.
func (c *openChannel) answer(head *protocol.Response, body io.Reader, response *http.Response) (rest io.Reader) {
	start, err := io.ReadAll(io.LimitReader(body, channel.MaxBody+1))
	var turn *protocol.Turn
	if err == nil && len(response.Trailer) == 0 {
		turn = c.end.Answer(head, start)
	}
	if turn == nil {
		return io.MultiReader(bytes.NewReader(start), body)
	}
	turn.Last = !c.keep()
	c.stream.OnFrame(func(frame protocol.Frame) {
		if next, asks := frame.(*protocol.Turn); asks && !turn.Last {
			c.begin(next)
		}
	})
	c.stream.Send(turn)
	return nil
}

// keep says whether there is room for the channel's history.
func (c *openChannel) keep() bool {
	kept := c.forwarder.channels.resize(c.stream.Node, &c.held, channelOverhead+c.tokenSize+c.end.Size())
	if !kept {
		c.end = nil
	}
	// The stream may have ended, and released less, meanwhile.
	if !kept || c.stream.Context().Err() != nil {
		c.release()
	}
	return kept
}
