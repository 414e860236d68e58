package flow

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// MaxWindow is the most that a window grows to.
	MaxWindow = 512 << 10
	// A window grows by this factor each time that all of it is read within busyTime.
	growth, busyTime = 4, 5 * time.Second
	// Pieces are joined up to this size, as each costs memory of its own.
	joinUpTo = 4 << 10
)

// ErrOverrun means that the sender has sent more than it had credit for.
var ErrOverrun = errors.New("a body came faster than its credit allows")

// Window says how much a Receiver may hold.
type Window struct {
	Size int
	// Granted says that the sender begins with credit for Size. Otherwise it gets that with the first read.
	Granted bool
	// Tolerance is by how much the sender may exceed its credit.
	Tolerance int
	// Budget, if set, lets the window grow, as a part of Client's.
	Budget *Budget
	Client string
}

// Receiver is the receiving end, as a reader.
type Receiver struct {
	// Fixed.
	ctx    context.Context
	window Window
	grant  func(*protocol.Credit)
	ready  chan struct{}

	mu     sync.Mutex
	pieces [][]byte
	// err follows the pieces.
	err     error
	trailer map[string][]string
	// credit is what the sender may still send, and owed what there is room for besides.
	credit, owed int
	// grown is what the window has from the budget.
	grown int
	// lap counts what has been read since lapStart, up to a window.
	lap      int
	lapStart time.Time
}

// NewReceiver returns one that sends its Credit through grant, and can be read until ctx ends. It must be closed.
func NewReceiver(ctx context.Context, window Window, grant func(*protocol.Credit)) *Receiver {
	r := &Receiver{ctx: ctx, window: window, grant: grant, ready: make(chan struct{}, 1), owed: window.Size, lapStart: time.Now()}
	if window.Granted {
		r.credit, r.owed = window.Size, 0
	}
	return r
}

// Put takes a frame from the sender, and keeps its data. It never blocks.
func (r *Receiver) Put(body *protocol.Body) {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer signal(r.ready)
	if r.err != nil {
		return
	}
	r.credit -= len(body.Data)
	if r.credit < -r.window.Tolerance {
		r.err = ErrOverrun
		return
	}
	switch last := len(r.pieces) - 1; {
	case len(body.Data) == 0:
	case last >= 0 && len(r.pieces[last])+len(body.Data) <= joinUpTo:
		r.pieces[last] = append(r.pieces[last], body.Data...)
	default:
		r.pieces = append(r.pieces, body.Data)
	}
	if body.End {
		r.err, r.trailer = io.EOF, body.Trailer
	}
}

// Fail has an error follow what has come, unless the end has.
func (r *Receiver) Fail(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err == nil {
		r.err = err
	}
	signal(r.ready)
}

func (r *Receiver) Read(into []byte) (int, error) {
	for {
		n, credit, err := r.take(into)
		if credit > 0 {
			r.grant(&protocol.Credit{Bytes: uint32(credit)}) //nolint:gosec // at most a window and its tolerance
		}
		if n > 0 || err != nil || len(into) == 0 {
			return n, err
		}
		select {
		case <-r.ready:
		case <-r.ctx.Done():
			return 0, context.Cause(r.ctx)
		}
	}
}

func (r *Receiver) take(into []byte) (n, credit int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for len(r.pieces) > 0 && n < len(into) {
		copied := copy(into[n:], r.pieces[0])
		n += copied
		r.pieces[0] = r.pieces[0][copied:]
		if len(r.pieces[0]) == 0 {
			r.pieces[0], r.pieces = nil, r.pieces[1:]
		}
	}
	switch {
	case r.err == nil:
		return n, r.freed(n), nil
	case len(r.pieces) == 0:
		return n, 0, r.err
	}
	return n, 0, nil
}

// freed notes that bytes have been read, and returns the credit that is now worth a frame.
func (r *Receiver) freed(bytes int) (credit int) {
	size := r.window.Size + r.grown
	r.owed += bytes
	r.lap += bytes
	if r.lap >= size {
		if r.window.Budget != nil && time.Since(r.lapStart) < busyTime {
			more := r.window.Budget.take(r.window.Client, min(size*growth, MaxWindow)-size)
			r.grown += more
			r.owed += more
		}
		r.lap, r.lapStart = 0, time.Now()
	}
	if r.owed < min(size/4, maxPiece) {
		return 0
	}
	credit, r.owed = r.owed, 0
	r.credit += credit
	return credit
}

// Trailer returns what came with the end.
func (r *Receiver) Trailer() map[string][]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.trailer
}

// Close drops what is unread, ends any read, and gives the window back.
func (r *Receiver) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.grown > 0 {
		r.window.Budget.give(r.window.Client, r.grown)
	}
	r.pieces, r.grown, r.err = nil, 0, io.ErrClosedPipe
	signal(r.ready)
	return nil
}
