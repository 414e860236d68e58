// Package post carries the messages of a host's own controllers and modules over
// a link's notice stream, in order and with a receipt for each.
package post

import (
	"context"
	"fmt"
	"runtime/debug"
	"sync"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// A mailbox gives receipts at once while it has fewer messages and bytes than
// this, so that two handlers can send to each other. Beyond that it holds the sender back.
const (
	promptMessages = 64
	promptBytes    = 1 << 20
	// While its handler itself waits for a receipt, it must hold nobody back, or two could
	// wait for each other for ever. Then it takes this much, and refuses the rest.
	maxMessages = 4096
	maxBytes    = 16 << 20
)

// Handler gets a module's messages: each peer's one at a time and in order, different peers' concurrently.
type Handler func(ctx context.Context, peer string, content []byte)

// Office holds one side's mailboxes. They outlast connections, so that a reconnect keeps the order.
type Office struct {
	// Fixed once the first line is open.
	handlers map[string]Handler
	ctx      context.Context
	cancel   context.CancelFunc

	mu       sync.Mutex
	boxes    map[address]*mailbox
	handling sync.WaitGroup
}

type address struct{ peer, module string }

// mailbox exists while it has letters, or its handler is busy.
type mailbox struct {
	letters []letter
	bytes   int
	// owed counts the letters whose receipt is held back.
	owed int
	// sending counts the sends that its handler is in.
	sending int
}

type letter struct {
	content []byte
	// receipt is nil if it has been sent.
	receipt func()
}

// NewOffice returns an office with no modules.
func NewOffice() *Office {
	o := &Office{handlers: map[string]Handler{}, boxes: map[address]*mailbox{}}
	o.ctx, o.cancel = context.WithCancel(context.Background())
	return o
}

// Handle adds a module.
func (o *Office) Handle(module string, handler Handler) { o.handlers[module] = handler }

// Run waits for ctx to end, and then for the handlers.
func (o *Office) Run(ctx context.Context) error {
	<-ctx.Done()
	o.mu.Lock()
	o.cancel()
	o.mu.Unlock()
	o.handling.Wait()
	return nil
}

// accept never blocks. It calls receipt, now or later, unless it returns an error.
func (o *Office) accept(to address, content []byte, receipt func()) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	box := o.boxes[to]
	switch {
	case o.handlers[to.module] == nil:
		return fmt.Errorf("nothing there handles messages for %.100q", to.module)
	case len(content) > protocol.MaxMessage:
		return fmt.Errorf("it is %w of %d bytes", protocol.ErrTooLarge, protocol.MaxMessage)
	case o.ctx.Err() != nil:
		return fmt.Errorf("%q is stopping", to.module)
	case box == nil:
		box = &mailbox{}
		o.boxes[to] = box
		o.handling.Go(func() { o.empty(to, box) })
	case box.owed >= protocol.MessageWindow || len(box.letters) >= maxMessages || box.bytes >= maxBytes:
		return fmt.Errorf("%q has too many messages waiting", to.module)
	}
	if box.sending > 0 || len(box.letters) < promptMessages && box.bytes < promptBytes {
		receipt()
		receipt = nil
	} else {
		box.owed++
	}
	box.letters, box.bytes = append(box.letters, letter{content, receipt}), box.bytes+len(content)
	return nil
}

func (o *Office) empty(to address, box *mailbox) {
	for {
		o.mu.Lock()
		if len(box.letters) == 0 || o.ctx.Err() != nil {
			delete(o.boxes, to)
			o.mu.Unlock()
			return
		}
		next := box.letters[0]
		box.letters[0], box.letters, box.bytes = letter{}, box.letters[1:], box.bytes-len(next.content)
		if next.receipt != nil {
			box.owed--
			next.receipt()
		}
		o.mu.Unlock()
		o.handOver(context.WithValue(o.ctx, mailboxKey{o}, box), to, next.content)
	}
}

// mailboxKey finds, in a handler's context, the mailbox that it is emptying.
type mailboxKey struct{ office *Office }

// sending gives the receipts that a handler's mailbox owes, and has it owe none until done is called.
func (o *Office) sending(ctx context.Context) (done func()) {
	box, ok := ctx.Value(mailboxKey{o}).(*mailbox)
	if !ok {
		return func() {}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	box.sending++
	for i := len(box.letters) - 1; box.owed > 0; i-- {
		if held := &box.letters[i]; held.receipt != nil {
			held.receipt()
			held.receipt = nil
			box.owed--
		}
	}
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		box.sending--
	}
}

func (o *Office) handOver(ctx context.Context, to address, content []byte) {
	defer func() {
		if recover() != nil {
			klog.ErrorS(nil, "A message caused a panic in its handler", "module", to.module, "peer", to.peer, "stack", string(debug.Stack()))
		}
	}()
	o.handlers[to.module](ctx, to.peer, content)
}
