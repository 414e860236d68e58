package hub

import (
	"fmt"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxOpeningBytes bounds the opening frames of a node's open streams, such as the bodies of its writes.
const maxOpeningBytes = 96 << 20

// streamTable has the open streams of one connection.
type streamTable struct {
	open         map[uint64]streamState
	openingBytes int
	// awaited counts those that are.
	awaited int
}

type streamState struct {
	openingBytes int
	view         bool
	// awaited says that an answer is about to come, with which the frames of views can share a packet.
	awaited bool
	// muted is set with a Refusal, which nothing may follow.
	muted bool
}

// received notes a node's frame. A node keeps to the limits by itself, so one that does not loses its link.
func (t *streamTable) received(stream uint64, frame protocol.Frame, size int) (opens bool, err error) {
	state, open := t.open[stream]
	if _, cancel := frame.(*protocol.Cancel); cancel {
		t.setAwaited(stream, false)
		t.openingBytes -= state.openingBytes
		delete(t.open, stream)
		return false, nil
	}
	if !open {
		t.openingBytes += size
		if len(t.open) >= protocol.MaxStreams || t.openingBytes > maxOpeningBytes {
			return false, fmt.Errorf("the node opened more than %d streams, or %d bytes of them", protocol.MaxStreams, maxOpeningBytes)
		}
		_, view := frame.(*protocol.Subscribe)
		t.open[stream] = streamState{openingBytes: size, view: view}
	}
	if gathers(frame) && !state.muted {
		t.setAwaited(stream, true)
	}
	return !open, nil
}

// gathers is true for a request, whose own event comes with its answer, and for a view that has resumed among many.
func gathers(frame protocol.Frame) bool {
	switch frame := frame.(type) {
	case *protocol.Channel, *protocol.Turn:
		return true
	case *protocol.Subscribe:
		return frame.Abridged
	}
	return false
}

func (t *streamTable) setAwaited(stream uint64, awaited bool) {
	state, open := t.open[stream]
	if !open || state.awaited == awaited {
		return
	}
	state.awaited = awaited
	t.open[stream] = state
	if awaited {
		t.awaited++
	} else {
		t.awaited--
	}
}

func (t *streamTable) mute(stream uint64) {
	if state, open := t.open[stream]; open {
		state.muted = true
		t.open[stream] = state
	}
}
