package hub

import (
	"fmt"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxOpeningBytes bounds the opening frames of a node's open streams, such as the bodies of its writes.
	maxOpeningBytes = 96 << 20
	// answerWait is how long a view's frame waits to share a packet with an answer that is about to come.
	answerWait = 25 * time.Millisecond
	// resumeWait is how long the word that a resumed view is unchanged waits for the others', which come at the pace of their reviews.
	resumeWait = 500 * time.Millisecond
)

// awaiting is what a stream is about to be sent.
type awaiting int

const (
	nothing awaiting = iota
	// anAnswer is that to a request, whose own event comes at about the same time.
	anAnswer
	// aResumption is the outcome for a view that has resumed among many.
	aResumption
)

// streamTable has the open streams of one connection.
type streamTable struct {
	open         map[uint64]streamState
	openingBytes int
	// awaited counts those that await anything.
	awaited int
}

type streamState struct {
	openingBytes int
	view         bool
	awaits       awaiting
	// muted is set with a Refusal, which nothing may follow.
	muted bool
}

// received notes a node's frame. A node keeps to the limits by itself, so one that does not loses its link.
func (t *streamTable) received(stream uint64, frame protocol.Frame, size int) (opens bool, err error) {
	state, open := t.open[stream]
	if _, cancel := frame.(*protocol.Cancel); cancel {
		t.await(stream, nothing)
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
	if awaits := awaitedAfter(frame); awaits != nothing && !state.muted {
		t.await(stream, awaits)
	}
	return !open, nil
}

func awaitedAfter(frame protocol.Frame) awaiting {
	switch frame := frame.(type) {
	case *protocol.Channel, *protocol.Turn:
		return anAnswer
	case *protocol.Subscribe:
		if frame.Abridged {
			return aResumption
		}
	}
	return nothing
}

// sent notes a frame of the cloud's, and returns how long it may wait for others if it is a view's.
func (t *streamTable) sent(stream uint64, frame protocol.Encoded) time.Duration {
	var outcome protocol.Frame
	if t.open[stream].awaits == aResumption {
		const largestOutcome = 64
		outcome, _ = protocol.Decode(frame, largestOutcome) // any other frame is no outcome
	}
	if _, liveFollows := outcome.(*protocol.Commit); liveFollows {
		return resumeWait
	}
	t.await(stream, nothing)
	switch _, live := outcome.(*protocol.Live); {
	case t.awaited == 0:
		return 0
	case live:
		return resumeWait
	}
	return answerWait
}

func (t *streamTable) await(stream uint64, awaits awaiting) {
	state, open := t.open[stream]
	if !open || state.awaits == awaits {
		return
	}
	if state.awaits == nothing {
		t.awaited++
	}
	if awaits == nothing {
		t.awaited--
	}
	state.awaits = awaits
	t.open[stream] = state
}

func (t *streamTable) mute(stream uint64) {
	if state, open := t.open[stream]; open {
		state.muted = true
		t.open[stream] = state
	}
}
