package simnode

import (
	"context"
	"fmt"

	"github.com/metarelay/metarelay/internal/channel"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
)

// Channel has one caller's small requests forwarded, one at a time.
type Channel struct {
	node    *Node
	stream  uint64
	end     channel.Node
	answers chan protocol.Encoded
	// Last says that the cloud takes no more on it.
	Last bool
}

// Channel returns one that its first request opens.
func (n *Node) Channel() *Channel { return &Channel{node: n, answers: make(chan protocol.Encoded, 1)} }

// Request fails unless the answer comes in a Turn.
func (c *Channel) Request(ctx context.Context, request *protocol.Request) (api.Answer, error) {
	if frame := c.end.Ask(request); c.stream != 0 {
		c.node.Send(c.stream, frame)
	} else {
		c.stream = c.node.Open(protocol.Encode(frame), c.take)
	}
	select {
	case encoded := <-c.answers:
		return c.read(encoded)
	case <-c.node.done:
		return api.Answer{}, errDown
	case <-ctx.Done():
		return api.Answer{}, ctx.Err()
	}
}

func (c *Channel) take(_ uint64, frame protocol.Encoded) {
	select {
	case c.answers <- frame:
	default:
	}
}

func (c *Channel) read(encoded protocol.Encoded) (api.Answer, error) {
	frame, err := protocol.Decode(encoded, protocol.MaxDownstream)
	if err != nil {
		return api.Answer{}, err
	}
	turn, is := frame.(*protocol.Turn)
	if !is {
		return api.Answer{}, fmt.Errorf("the answer is %+v", frame)
	}
	head, body, err := c.end.Answered(turn)
	if err != nil {
		return api.Answer{}, err
	}
	c.Last = turn.Last
	return api.Answer{Code: head.Status, Body: body}, nil
}
