package protocol

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync"

	"github.com/fxamacker/cbor/v2"
	"github.com/klauspost/compress/zstd"
)

// Encoded is a frame as it travels. It is immutable, so many links can share one.
type Encoded []byte

var (
	// ErrTooLarge marks a frame or an object over its limit.
	ErrTooLarge = errors.New("over the size limit")
	// ErrUnknownFrame marks a frame type from a later release.
	ErrUnknownFrame = errors.New("unknown frame type")
)

const (
	compressedBit = 0x80
	// compressFrom is the size below which zstd's own header eats the gain.
	compressFrom = 192
	zstdWindow   = 1 << 20
)

var (
	encoding = must(cbor.CoreDetEncOptions().EncMode())
	// Headers and selectors come from callers, who may send any bytes.
	decoding = must(cbor.DecOptions{UTF8: cbor.UTF8DecodeInvalid, IndefLength: cbor.IndefLengthForbidden}.DecMode())

	// A compressor takes megabytes, which a node that seldom needs one gets back. compressing bounds their number.
	compressors = sync.Pool{New: func() any {
		return must(zstd.NewWriter(nil, zstd.WithEncoderCRC(false), zstd.WithWindowSize(zstdWindow), zstd.WithLowerEncoderMem(true), zstd.WithEncoderConcurrency(1)))
	}}
	compressing  = make(chan struct{}, min(runtime.GOMAXPROCS(0), 8))
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		return must(zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxMemory(MaxDownstream)))
	})
)

// must is for errors that only constant options or types can cause, never input.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Encode encodes a frame, compressed where that makes it smaller.
func Encode(f Frame) Encoded {
	if turn, packed := f.(*Turn); packed {
		return append(Encoded{turn.tag()}, turn.Data...)
	}
	body := must(encoding.Marshal(f))
	if len(body) >= compressFrom {
		head := binary.AppendUvarint([]byte{f.tag() | compressedBit}, uint64(len(body)))
		if packed := compress(body, head); len(packed) <= len(body) {
			return packed
		}
	}
	return append(append(make(Encoded, 0, 1+len(body)), f.tag()), body...)
}

func compress(body, onto []byte) []byte {
	compressing <- struct{}{}
	defer func() { <-compressing }()
	compressor, _ := compressors.Get().(*zstd.Encoder)
	defer compressors.Put(compressor)
	return compressor.EncodeAll(body, onto)
}

// Size is the length of the frame once decompressed, as the frame declares it.
func (e Encoded) Size() int {
	if len(e) == 0 || e[0]&compressedBit == 0 {
		return len(e)
	}
	size, _ := binary.Uvarint(e[1:])
	return int(min(size, 1<<30)) + 1 //nolint:gosec // bounded right here
}

// Decode decodes a frame. One that is, or would grow, larger than limit is
// refused before anything is allocated for it.
func Decode(e Encoded, limit int) (Frame, error) {
	if len(e) == 0 {
		return nil, errors.New("empty frame")
	}
	if size := max(len(e), e.Size()); size > limit {
		return nil, fmt.Errorf("frame of %d bytes is %w of %d", size, ErrTooLarge, limit)
	}
	if e[0]&^(turnPacking|turnLast) == tagTurn {
		return &Turn{Packing: Packing(e[0] & turnPacking), Last: e[0]&turnLast != 0, Data: bytes.Clone(e[1:])}, nil
	}
	f := newFrame(e[0] &^ compressedBit)
	if f == nil {
		return nil, fmt.Errorf("%w %d", ErrUnknownFrame, e[0]&^compressedBit)
	}
	body := []byte(e[1:])
	if e[0]&compressedBit != 0 {
		size, n := binary.Uvarint(body)
		if n <= 0 {
			return nil, errors.New("compressed frame declares no size")
		}
		var err error
		if body, err = decompressor().DecodeAll(body[n:], make([]byte, 0, size)); err != nil {
			return nil, fmt.Errorf("decompressing a frame that declares %d bytes: %w", size, err)
		}
	}
	if err := decoding.Unmarshal(body, f); err != nil {
		return nil, fmt.Errorf("decoding %T: %w", f, err)
	}
	return f, nil
}
