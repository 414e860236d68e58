package exchange

import (
	"context"
	"errors"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Stream is one conversation with one node.
type Stream struct {
	Address
	Node string

	exchange *Exchange
	ctx      context.Context
	*shared
}

// shared is what a stream has in common with its parts.
type shared struct {
	stop   context.CancelFunc
	handle atomic.Pointer[func(protocol.Frame)]
	// turn ends the stream's turn, and is nil if it has none.
	turn atomic.Pointer[func()]

	mu    sync.Mutex
	ended bool
	onEnd []func()
}

// OnEnd is context.AfterFunc for the stream's context, at a tenth of the memory. The functions run in turn, in one goroutine.
func (s *shared) OnEnd(do func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ended {
		go do()
		return
	}
	s.onEnd = append(s.onEnd, do)
}

func (s *shared) endTurn() {
	if end := s.turn.Swap(nil); end != nil {
		(*end)()
	}
}

func (s *shared) cancel() {
	s.stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	onEnd := s.onEnd
	s.ended, s.onEnd = true, nil
	if len(onEnd) == 0 {
		return
	}
	go func() {
		for _, do := range onEnd {
			do()
		}
	}()
}

// Context ends with the stream.
func (s *Stream) Context() context.Context { return s.ctx }

// OnFrame sets who gets the node's further frames. handle must not block.
func (s *Stream) OnFrame(handle func(protocol.Frame)) { s.handle.Store(&handle) }

// Go runs a part of the conversation as a Service is run. The part's context ends when it returns. Only a Service or a frame's handler may call it.
func (s *Stream) Go(serve func(part *Stream) error) {
	part := *s
	var end context.CancelFunc
	part.ctx, end = context.WithCancel(s.ctx)
	s.exchange.serving.Go(func() {
		defer end()
		part.run(func() error { return serve(&part) })
	})
}

func (s *Stream) run(serve func() error) {
	defer func() {
		if recover() != nil {
			klog.ErrorS(nil, "A node's request caused a panic", "node", s.Node, "stack", string(debug.Stack()))
			s.Refuse(errors.New("internal error in metarelay-cloud"))
		}
	}()
	if err := serve(); err != nil {
		s.Refuse(err)
	}
}

// Send queues a frame.
func (s *Stream) Send(f protocol.Frame) { s.SendEncoded(protocol.Encode(f), nil) }

// SendEncoded queues a frame. sent, if not nil, is closed when it has left the queue.
func (s *Stream) SendEncoded(frame protocol.Encoded, sent chan<- struct{}) {
	if s.ctx.Err() == nil {
		s.exchange.deliver(Delivery{To: []Address{s.Address}, Frame: frame, Sent: sent})
	}
	s.endTurn()
}

// Refuse tells the node why the stream ends, and ends it.
func (s *Stream) Refuse(err error) {
	if s.ctx.Err() == nil {
		refusal := RefusalOf(err)
		s.exchange.refused(refusal.Reason)
		s.exchange.deliver(Delivery{To: []Address{s.Address}, Frame: protocol.Encode(refusal), Last: true})
	}
	s.cancel()
}

// RefusalOf returns the Refusal in err. Any other error is taken to pass with time.
func RefusalOf(err error) *protocol.Refusal {
	if refusal, ok := errors.AsType[*protocol.Refusal](err); ok {
		return refusal
	}
	return &protocol.Refusal{Reason: protocol.Unavailable, Message: err.Error()}
}
