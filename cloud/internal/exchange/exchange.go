// Package exchange is the controller's side of the bus. It turns the hub's
// messages into streams, and runs a service for each stream that a node opens.
package exchange

import (
	"context"
	"sync"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Address names a stream on one connection of one node. A session's number is never used again.
type Address struct {
	Session, Stream uint64
}

// Upstream is a frame from a node, on its way from the hub. Before the hub
// forgets a stream, for whatever reason, it sends Cancel for it.
type Upstream struct {
	From Address
	// Node is the name in the node's certificate.
	Node string
	// Opens marks a stream's first frame, and Resumed one that has come in a Resume.
	Opens, Resumed bool
	Frame          protocol.Frame
}

// Delivery is a frame on its way to the hub, once for its whole audience.
type Delivery struct {
	To []Address
	// Everyone sends the frame to every node's notice stream.
	Everyone bool
	Frame    protocol.Encoded
	// Last mutes the audience's streams after this frame.
	Last bool
	// Idle says that nobody waits for the frame, so that it needs no packet of its own.
	Idle bool
	// Sent, which needs an audience of one, is closed when the frame has left the hub's queue.
	Sent chan<- struct{}
}

// Service answers a stream. Its error reaches the node as a Refusal. The stream
// stays open after it returns, until the node closes it.
type Service func(s *Stream, opening protocol.Frame) error

// Exchange holds the open streams.
type Exchange struct {
	// Fixed.
	deliver func(Delivery)
	service Service
	refused func(protocol.Reason)

	mu      sync.Mutex
	streams map[Address]*Stream // nil once stopped
	serving sync.WaitGroup

	turns turns
}

// New returns an exchange that answers through deliver.
func New(deliver func(Delivery), service Service, refused func(protocol.Reason)) *Exchange {
	return &Exchange{deliver: deliver, service: service, refused: refused, streams: map[Address]*Stream{}, turns: turns{bySession: map[uint64]*line{}}}
}

// Handle takes a message from the controller's inbox. It never blocks.
func (e *Exchange) Handle(m Upstream) {
	e.mu.Lock()
	defer e.mu.Unlock()
	s := e.streams[m.From]
	_, cancelled := m.Frame.(*protocol.Cancel)
	switch {
	case m.Opens && e.streams != nil:
		s = &Stream{Address: m.From, Node: m.Node, exchange: e, shared: &shared{}}
		s.ctx, s.stop = context.WithCancel(context.Background())
		e.streams[m.From] = s
		if m.Resumed {
			e.turns.add(turn{s, func() { e.serve(s, m.Frame) }})
		} else {
			e.serve(s, m.Frame)
		}
	case s == nil:
	case cancelled:
		s.cancel()
		delete(e.streams, m.From)
	default:
		if handle := s.handle.Load(); handle != nil {
			(*handle)(m.Frame)
		}
	}
}

func (e *Exchange) serve(s *Stream, opening protocol.Frame) {
	e.serving.Go(func() {
		defer s.endTurn()
		s.run(func() error { return e.service(s, opening) })
	})
}

// Run waits for ctx to end, then ends all streams and waits for their services.
func (e *Exchange) Run(ctx context.Context) error {
	<-ctx.Done()
	e.mu.Lock()
	for _, s := range e.streams {
		s.cancel()
	}
	e.streams = nil
	e.mu.Unlock()
	e.turns.stop()
	e.serving.Wait()
	return nil
}
