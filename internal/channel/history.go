package channel

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/flate"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxHead is far above the URI and the headers that clients send, without their token.
	maxHead    = 16 << 10
	maxMessage = binary.MaxVarintLen16 + maxHead + MaxBody
	// dictionarySize is as far as DEFLATE looks back.
	dictionarySize = 32 << 10
	deflateLevel   = 8
)

var errMalformed = errors.New("a channel's message is malformed")

// message is a request or an answer. Its bytes are the length of its head, the head and the body.
type message struct{ head, body []byte }

func (m message) bytes() []byte {
	return slices.Concat(binary.AppendUvarint(nil, uint64(len(m.head))), m.head, m.body)
}

func (m message) fits() bool { return len(m.head) <= maxHead && len(m.body) <= MaxBody }

func parseMessage(plain []byte) (message, error) {
	size, n := binary.Uvarint(plain)
	if n <= 0 || size > uint64(len(plain[n:])) {
		return message{}, errMalformed
	}
	m := message{head: plain[n:][:size:size], body: slices.Clip(plain[n:][size:])}
	if !m.fits() {
		return message{}, fmt.Errorf("a channel's message is %w", protocol.ErrTooLarge)
	}
	return m, nil
}

// history is what has crossed on a channel. As the two sides take turns, theirs are equal.
type history struct {
	sent, received message
	dictionary     []byte
}

func (h *history) size() int {
	return len(h.sent.head) + len(h.sent.body) + len(h.received.head) + len(h.received.body) + len(h.dictionary)
}

// baseOf returns what a sender's edits apply to.
func baseOf(packing protocol.Packing, senders, peers message) []byte {
	if packing == protocol.EditedPeers {
		return message{senders.head, peers.body}.bytes()
	}
	return senders.bytes()
}

func (h *history) pack(m message) *protocol.Turn {
	plain := m.bytes()
	var best *protocol.Turn
	for _, packing := range []protocol.Packing{protocol.EditedOwn, protocol.EditedPeers} {
		edits, few := editsOf(baseOf(packing, h.sent, h.received), plain)
		if few && (best == nil || len(edits) < len(best.Data)) {
			best = &protocol.Turn{Packing: packing, Data: edits}
		}
	}
	if best == nil {
		best = &protocol.Turn{Packing: protocol.Deflated, Data: deflate(plain, h.dictionary)}
		h.learn(plain)
	}
	// The caller's body may be the start of a larger buffer.
	h.sent, _ = parseMessage(plain)
	return best
}

// unpack returns memory that is the history's too.
func (h *history) unpack(turn *protocol.Turn) (m message, err error) {
	var plain []byte
	switch turn.Packing {
	case protocol.Deflated:
		plain, err = inflate(turn.Data, h.dictionary)
		h.learn(plain)
	case protocol.EditedOwn, protocol.EditedPeers:
		if len(turn.Data) > maxEdits {
			return m, errMalformed
		}
		plain, err = applyEdits(baseOf(turn.Packing, h.received, h.sent), turn.Data)
	default:
		err = errMalformed
	}
	if err != nil {
		return m, err
	}
	h.received, err = parseMessage(plain)
	return h.received, err
}

func (h *history) learn(plain []byte) {
	plain = plain[max(len(plain)-dictionarySize, 0):]
	kept := h.dictionary[max(len(h.dictionary)+len(plain)-dictionarySize, 0):]
	h.dictionary = slices.Concat(kept, plain)
}

// A compressor takes a megabyte, which a node that seldom needs one gets back.
var compressors = sync.Pool{New: func() any {
	compressor, _ := flate.NewWriter(nil, deflateLevel) // the level is valid
	return compressor
}}

func deflate(plain, dictionary []byte) []byte {
	compressor, _ := compressors.Get().(*flate.Writer)
	defer compressors.Put(compressor)
	var packed bytes.Buffer
	compressor.ResetDict(&packed, dictionary)
	_, _ = compressor.Write(plain) // a buffer takes all
	_ = compressor.Close()
	return packed.Bytes()
}

func inflate(packed, dictionary []byte) ([]byte, error) {
	plain, err := io.ReadAll(io.LimitReader(flate.NewReaderDict(bytes.NewReader(packed), dictionary), maxMessage+1))
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errMalformed, err)
	}
	return plain, nil
}
