package link

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/metarelay/metarelay/pkg/protocol"
)

var errBadPacket = errors.New("malformed packet")

type fragment struct {
	stream uint64
	data   []byte
	more   bool
	// size includes the head.
	size int
}

func firstFragment(packet []byte) (f fragment, ok bool) {
	stream, n := binary.Uvarint(packet)
	if n <= 0 {
		return f, false
	}
	head, m := binary.Uvarint(packet[n:])
	if m <= 0 || head>>1 == 0 || head>>1 > uint64(len(packet[n+m:])) {
		return f, false
	}
	data := packet[n+m:][:head>>1]
	return fragment{stream: stream, data: data, more: head&1 != 0, size: n + m + len(data)}, true
}

// assembler joins fragments into frames. The unfinished frames of all streams
// together stay within limit.
type assembler struct {
	limit   int
	partial map[uint64][]byte
	held    int
}

// feed passes on each frame that a packet completes. A frame may share the packet's memory.
func (a *assembler) feed(packet []byte, deliver func(stream uint64, frame protocol.Encoded) error) error {
	for len(packet) > 0 {
		f, ok := firstFragment(packet)
		if !ok {
			return errBadPacket
		}
		packet = packet[f.size:]
		stream, data := f.stream, f.data

		before, more := a.partial[stream], f.more
		if more || before != nil {
			if a.held += len(data); a.held > a.limit || len(a.partial) > 2*protocol.MaxStreams {
				return fmt.Errorf("unfinished frames are %w of %d bytes", protocol.ErrTooLarge, a.limit)
			}
			data = append(before, data...)
			if more {
				a.partial[stream] = data
				continue
			}
			delete(a.partial, stream)
			a.held -= len(data)
		}
		if err := deliver(stream, data); err != nil {
			return err
		}
	}
	return nil
}
