// Package flow carries a stream of bytes over the link as Body frames. The receiver owns
// the memory, and says with Credit frames how much more may come.
package flow

import (
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// A Body frame is begun when there is credit for minPiece, and carries at most maxPiece.
const minPiece, maxPiece = protocol.NarrowWindow / 4, protocol.BodyWindow / 4

// ErrClosed means that the receiver takes no more.
var ErrClosed = errors.New("the other end takes no more")

// Queue puts a frame on the link without blocking, and closes sent when it has left the link's queue.
type Queue func(frame protocol.Encoded, sent chan<- struct{})

// Sender is the sending end. It has one frame at a time in the link's queue, so however
// many senders there are, and however slow the link is, they make no backlog.
type Sender struct {
	// Fixed.
	queue  Queue
	grown  chan struct{}
	closed chan struct{}
	close  func()

	credit atomic.Int64

	// lock guards what follows. It is a channel, as it is held for as long as a frame waits for the link.
	lock chan struct{}
	// gathered has been read and not yet queued.
	gathered []byte
	// sent is closed when the last frame has left the queue.
	sent chan struct{}
}

// NewSender returns one that may send so many bytes before its first Credit.
func NewSender(queue Queue, credit int) *Sender {
	s := &Sender{queue: queue, grown: make(chan struct{}, 1), closed: make(chan struct{}), lock: make(chan struct{}, 1), sent: make(chan struct{})}
	s.close = sync.OnceFunc(func() { close(s.closed) })
	s.credit.Store(int64(credit))
	close(s.sent)
	return s
}

// Grant takes a frame from the receiver. It never blocks.
func (s *Sender) Grant(credit *protocol.Credit) {
	if credit.End {
		s.close()
	}
	s.credit.Add(int64(credit.Bytes))
	signal(s.grown)
}

// Closed is closed when the receiver has said that it takes no more.
func (s *Sender) Closed() <-chan struct{} { return s.closed }

// Source is what a Sender sends.
type Source struct {
	io.Reader
	// Linger is how long bytes may wait for more. Larger pieces compress better.
	Linger time.Duration
	// Trailer, if set, is called at the end.
	Trailer func() map[string][]string
}

// Copy sends all of a source, and then its end. It reads only what it has credit for.
func (s *Sender) Copy(ctx context.Context, from Source) error {
	var buffer []byte
	for {
		size, err := s.awaitCredit(ctx)
		if err != nil {
			return err
		}
		if len(buffer) < size {
			buffer = make([]byte, size)
		}
		err = s.gather(ctx, from, buffer[:size])
		last := &protocol.Body{End: errors.Is(err, io.EOF)}
		if last.End && from.Trailer != nil {
			last.Trailer = from.Trailer()
		}
		s.flush(ctx, last)
		if last.End {
			return ctx.Err()
		}
		if err != nil {
			return err
		}
	}
}

func (s *Sender) awaitCredit(ctx context.Context) (size int, err error) {
	for ctx.Err() == nil {
		select {
		case <-s.closed:
			return 0, ErrClosed
		default:
		}
		if credit := s.credit.Load(); credit >= minPiece {
			return int(min(credit, maxPiece)), nil
		}
		select {
		case <-s.grown:
		case <-ctx.Done():
		}
	}
	return 0, context.Cause(ctx)
}

// gather reads once or, if the source may linger, until the buffer is full. What has lingered long enough is sent meanwhile.
func (s *Sender) gather(ctx context.Context, from Source, buffer []byte) error {
	var lingering *time.Timer
	defer func() {
		if lingering != nil {
			lingering.Stop()
		}
	}()
	for {
		n, err := from.Read(buffer)
		s.credit.Add(int64(-n))
		first := s.add(buffer, n)
		buffer = buffer[n:]
		if err != nil || len(buffer) == 0 || from.Linger == 0 {
			return err
		}
		if first {
			lingering = time.AfterFunc(from.Linger, func() { s.flush(ctx, &protocol.Body{}) })
		}
	}
}

// add notes the first n bytes of a buffer, which goes on where the gathered bytes end. It says whether there were none.
func (s *Sender) add(buffer []byte, n int) (first bool) {
	s.lock <- struct{}{}
	defer func() { <-s.lock }()
	if len(s.gathered) == 0 {
		s.gathered = buffer[:n]
		return n > 0
	}
	s.gathered = s.gathered[:len(s.gathered)+n]
	return false
}

// flush queues the gathered bytes in a frame.
func (s *Sender) flush(ctx context.Context, frame *protocol.Body) {
	s.lock <- struct{}{}
	defer func() { <-s.lock }()
	frame.Data, s.gathered = s.gathered, nil
	if len(frame.Data) == 0 && !frame.End {
		return
	}
	encoded := protocol.Encode(frame)
	select {
	case <-s.sent:
		s.sent = make(chan struct{})
		s.queue(encoded, s.sent)
	case <-ctx.Done():
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
