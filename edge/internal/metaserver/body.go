package metaserver

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/render"
)

const (
	bufferSize = 64 << 10
	// A long answer is written faster from a larger buffer, which it has while the budget has room to spare.
	largeBufferSize = 256 << 10
	// Work that takes less memory than smallWork is not counted.
	smallWork = 128 << 10
	// keptFor is how long a rendered object waits for a client that takes nothing.
	keptFor = time.Second
)

var (
	errClientGone = errors.New("the client has gone")
	errChanged    = errors.New("an object was rendered differently the second time")

	buffers      = sync.Pool{New: func() any { return new([bufferSize]byte) }}
	largeBuffers = sync.Pool{New: func() any { return new([largeBufferSize]byte) }}
)

// body is an answer that is written as it is rendered. A client that does not read costs one buffer.
type body struct {
	ctx    context.Context
	budget *memory.Budget
	// begin is called before each write to the client, and says whether that is the last.
	begin func(last bool, size int) (io.Writer, error)

	// buffer is nil while it is empty.
	buffer []byte
	// long says that a buffer has been filled.
	long   bool
	filled int
	// sent says that the client has had something, and torn that this ends inside an object.
	sent, torn bool
}

// Add implements render.Out.
func (b *body) Add(pieces render.Pieces) error {
	for _, piece := range pieces {
		for len(piece) > 0 {
			if err := b.makeRoom(); err != nil {
				return err
			}
			piece = piece[b.fill(piece):]
		}
	}
	return nil
}

func (b *body) makeRoom() error {
	if b.buffer == nil || b.filled < len(b.buffer) {
		return nil
	}
	b.long = true
	return b.flush(false)
}

func (b *body) fill(from []byte) int {
	if b.buffer == nil {
		b.buffer = b.takeBuffer()
	}
	n := copy(b.buffer[b.filled:], from)
	b.filled += n
	return n
}

func (b *body) takeBuffer() []byte {
	if sending := b.budget.Sending; b.long && sending.Take(largeBufferSize, sending.Limit*3/4) {
		large, _ := largeBuffers.Get().(*[largeBufferSize]byte)
		return large[:]
	}
	small, _ := buffers.Get().(*[bufferSize]byte)
	return small[:]
}

// Work implements render.Out.
func (b *body) Work(memory int64, work func() error) error {
	if memory < smallWork {
		return work()
	}
	done, err := b.budget.Work(b.ctx, memory)
	if err != nil {
		return err
	}
	defer done()
	return work()
}

// AddMade implements render.Out. A large object stays in memory only while its client reads on, and
// the budget has room. Otherwise it is made again for the next buffer, so slow clients slow nobody down.
func (b *body) AddMade(memory int64, produce func() (render.Pieces, error)) error {
	if memory < smallWork {
		pieces, err := produce()
		if err != nil {
			return err
		}
		return b.Add(pieces)
	}
	kept := &keptPieces{account: b.budget.Sending}
	defer kept.release()
	offset, size := 0, -1
	fill := func(pieces render.Pieces) {
		for _, piece := range pieces.From(offset) {
			offset += b.fill(piece)
		}
		b.torn = offset != size
	}
	remake := func() error {
		pieces, err := produce()
		if err != nil {
			return err
		}
		if size >= 0 && pieces.Len() != size {
			return errChanged
		}
		size = pieces.Len()
		kept.keep(pieces)
		fill(pieces)
		return nil
	}
	for offset != size {
		stalled := time.AfterFunc(keptFor, kept.release)
		err := b.makeRoom()
		stalled.Stop()
		if err == nil && !kept.use(fill) {
			err = b.Work(memory, remake)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// keptPieces is a rendered object that the budget counts, and that can be taken away.
type keptPieces struct {
	account *memory.Account

	mu     sync.Mutex
	pieces render.Pieces
}

// keep takes one object that is larger than the whole share, if that is empty.
func (k *keptPieces) keep(pieces render.Pieces) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if size := int64(pieces.Len()); k.account.Take(size, min(k.account.Limit-size, 0)) {
		k.pieces = pieces
	}
}

func (k *keptPieces) use(read func(render.Pieces)) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.pieces != nil {
		read(k.pieces)
	}
	return k.pieces != nil
}

func (k *keptPieces) release() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.account.Add(-int64(k.pieces.Len()))
	k.pieces = nil
}

func (b *body) flush(last bool) error {
	if b.filled == 0 && !last {
		return nil
	}
	defer b.discard()
	to, err := b.begin(last, b.filled)
	b.sent = true
	if err == nil && b.filled > 0 {
		_, err = to.Write(b.buffer[:b.filled])
	}
	if err != nil {
		return errClientGone
	}
	return nil
}

func (b *body) discard() {
	switch len(b.buffer) {
	case bufferSize:
		buffers.Put((*[bufferSize]byte)(b.buffer))
	case largeBufferSize:
		largeBuffers.Put((*[largeBufferSize]byte)(b.buffer))
		b.budget.Sending.Add(-largeBufferSize)
	}
	b.buffer, b.filled = nil, 0
}
