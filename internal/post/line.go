package post

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var (
	// ErrNotConnected means that a message was not sent, as there is no link.
	ErrNotConnected = errors.New("not connected")
	// ErrNotTaken means that the peer has got a message, and refused it.
	ErrNotTaken = errors.New("the message was not taken")

	errUnknownOutcome = errors.New("it is unknown whether the message arrived")
)

// Line is an office's end of one connection.
type Line struct {
	// Fixed.
	office *Office
	peer   string
	send   func(protocol.Encoded)
	closed chan struct{}

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]unanswered
	// windows has, by module, a slot for each message without a receipt.
	windows map[string]chan struct{}
}

type unanswered struct {
	window  chan struct{}
	problem chan string
}

// Open returns the line to a peer. send queues a frame on the notice stream, and must not block.
func (o *Office) Open(peer string, send func(protocol.Encoded)) *Line {
	return &Line{office: o, peer: peer, send: send, closed: make(chan struct{}), waiting: map[uint64]unanswered{}, windows: map[string]chan struct{}{}}
}

// Close fails the sends that are under way.
func (l *Line) Close() { close(l.closed) }

// Send returns nil when the peer has the message in the module's mailbox. A nil line is not connected.
func (l *Line) Send(ctx context.Context, module string, content []byte) error {
	if len(content) > protocol.MaxMessage {
		return fmt.Errorf("a message of %d bytes is %w of %d", len(content), protocol.ErrTooLarge, protocol.MaxMessage)
	}
	if err := protocol.CheckModuleName(module); err != nil {
		return err
	}
	if l == nil {
		return ErrNotConnected
	}
	defer l.office.sending(ctx)()
	sent := unanswered{window: l.window(module), problem: make(chan string, 1)}
	select {
	case sent.window <- struct{}{}:
	case <-l.closed:
		return ErrNotConnected
	case <-ctx.Done():
		return ctx.Err()
	}
	l.mu.Lock()
	l.lastID++
	id := l.lastID
	l.waiting[id] = sent
	l.mu.Unlock()
	l.send(protocol.Encode(&protocol.Message{Module: module, Content: content, ID: id}))
	select {
	case problem := <-sent.problem:
		if problem != "" {
			return fmt.Errorf("%w: %s", ErrNotTaken, problem)
		}
		return nil
	case <-l.closed:
		return fmt.Errorf("the link was lost: %w", errUnknownOutcome)
	case <-ctx.Done():
		return fmt.Errorf("%w: %w", ctx.Err(), errUnknownOutcome)
	}
}

func (l *Line) window(module string) chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.windows[module] == nil {
		l.windows[module] = make(chan struct{}, protocol.MessageWindow)
	}
	return l.windows[module]
}

// Receive takes a frame if it is the post's, and says so. It never blocks.
func (l *Line) Receive(frame protocol.Frame) bool {
	switch f := frame.(type) {
	case *protocol.Message:
		id := f.ID
		if err := l.office.accept(address{l.peer, f.Module}, f.Content, func() { l.send(protocol.Encode(&protocol.Receipt{ID: id})) }); err != nil {
			l.send(protocol.Encode(&protocol.Receipt{ID: id, Problem: err.Error()}))
		}
	case *protocol.Receipt:
		l.mu.Lock()
		defer l.mu.Unlock()
		if sent, ok := l.waiting[f.ID]; ok {
			delete(l.waiting, f.ID)
			<-sent.window
			sent.problem <- fmt.Sprintf("%.200s", f.Problem)
		}
	default:
		return false
	}
	return true
}
