package uplink

import (
	"context"
	"errors"
	"io"

	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// bodies are the two directions of a forwarded request's stream. Neither waits for the other.
type bodies struct {
	down *flow.Receiver
	up   *flow.Sender
	// uploads says that the node has, or may have, a direction of its own.
	uploads bool
	// ctx ends with the request, with the link, with the cloud's Refusal, and with a failure of the upload.
	ctx    context.Context
	cancel context.CancelCauseFunc
}

func newBodies(ctx context.Context, s *Stream, window flow.Window, uploads bool) *bodies {
	b := &bodies{down: flow.NewReceiver(ctx, window, func(credit *protocol.Credit) { s.Send(credit) }), up: flow.NewSender(s.send, 0), uploads: uploads}
	b.ctx, b.cancel = context.WithCancelCause(ctx)
	return b
}

// take says whether a frame is done with. It never blocks.
func (b *bodies) take(frame protocol.Frame) bool {
	switch frame := frame.(type) {
	case *protocol.Body:
		b.down.Put(frame)
	case *protocol.Credit:
		b.up.Grant(frame)
	case *protocol.Refusal:
		b.fail(frame)
	default:
		return false
	}
	return true
}

// upload returns when all is sent, or no more can be.
func (b *bodies) upload(from io.Reader) {
	if err := b.up.Copy(b.ctx, flow.Source{Reader: from}); err != nil && !errors.Is(err, flow.ErrClosed) {
		b.fail(err)
	}
}

// fail leaves what has come of the answer to be read.
func (b *bodies) fail(err error) {
	b.down.Fail(err)
	b.cancel(err)
}

func (b *bodies) close() {
	b.cancel(nil)
	_ = b.down.Close() // it cannot fail
}
