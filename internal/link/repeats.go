package link

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// A frame that several streams have queued crosses once. For the others, the sender names it by how many frames ago that was.
const (
	// A frame can be named until so many frames, or so many bytes of them, have followed it.
	maxRecent, maxRecentBytes = 256, 256 << 10
	// maxRepeated is the largest frame that is kept for it.
	maxRepeated = 2 << 20
	// A sender whose queue is empty keeps a frame for so long. The views of a node that reconnects ask for it within that time.
	keepRecent = 5 * time.Second
	// maxRun bounds the streams of one repeat.
	maxRun = 512
)

type recentFrame struct {
	stream uint64
	size   int
	// frame is nil if it cannot be repeated.
	frame protocol.Encoded
	// sentAt is known to the sender alone.
	sentAt time.Time
}

// recent is the last frames that have crossed whole. The sender's are the end of the receiver's.
type recent struct {
	frames []recentFrame
	bytes  int
}

func (r *recent) add(f recentFrame) {
	if f.size > maxRepeated {
		f.frame = nil
	}
	r.frames = append(r.frames, f)
	r.bytes += f.size
	for len(r.frames) > maxRecent || r.bytes-r.frames[0].size > maxRecentBytes {
		r.dropOldest()
	}
}

func (r *recent) dropOldest() {
	r.bytes -= r.frames[0].size
	r.frames[0] = recentFrame{}
	r.frames = r.frames[1:]
}

// forget lets go of the frames that were sent up to a time.
func (r *recent) forget(upTo time.Time) {
	for len(r.frames) > 0 && !r.frames[0].sentAt.After(upTo) {
		r.dropOldest()
	}
	if len(r.frames) == 0 {
		r.frames = nil
	}
}

// find returns how many frames have followed one that is equal, and was for another stream.
func (r *recent) find(stream uint64, frame protocol.Encoded) (back int, found bool) {
	for i, f := range slices.Backward(r.frames) {
		if f.stream != stream && bytes.Equal(f.frame, frame) {
			return len(r.frames) - 1 - i, true
		}
	}
	return 0, false
}

func (r *recent) at(back int) recentFrame { return r.frames[len(r.frames)-1-back] }

// repeater is the sender's side.
type repeater struct {
	recent recent
	// run is the streams of the repeat that is being made, with that of its frame. back names the frame.
	run  []uint64
	back int
	// lastRun need not be sent again.
	lastRun []uint64
}

// reserved is the most that the run will take in the packet, with one more stream.
func (r *repeater) reserved() int {
	if len(r.run) == 0 {
		return 2 * maxFragmentHead
	}
	return 3*maxFragmentHead + len(r.run)*binary.MaxVarintLen64
}

// repeat has a stream get a recent frame. The packet gets any run that this ends.
func (r *repeater) repeat(packet []byte, stream uint64, back int) []byte {
	if back != r.back || len(r.run) == maxRun || slices.Contains(r.run, stream) {
		packet = r.endRun(packet)
	}
	if len(r.run) == 0 {
		r.run, r.back = []uint64{r.recent.at(back).stream}, back
	}
	r.run = append(r.run, stream)
	return packet
}

func (r *repeater) endRun(packet []byte) []byte {
	if len(r.run) == 0 {
		return packet
	}
	slices.Sort(r.run)
	message := []byte{controlRepeat, byte(r.back)} //nolint:gosec // it is below maxRecent
	if !slices.Equal(r.run, r.lastRun) {
		var previous uint64
		for _, stream := range r.run {
			message = binary.AppendUvarint(message, stream-previous)
			previous = stream
		}
	}
	r.lastRun, r.run = r.run, nil
	return appendFragment(packet, controlStream, message, false)
}

// repeated is the receiver's side.
type repeated struct {
	recent  recent
	lastRun []uint64
}

// deliver passes a recent frame on again, for each stream of a repeat.
func (r *repeated) deliver(message []byte, to func(stream uint64, frame protocol.Encoded) error) error {
	if len(message) == 0 || int(message[0]) >= len(r.recent.frames) {
		return errBadPacket
	}
	original := r.recent.at(int(message[0]))
	if original.frame == nil || !r.readRun(message[1:]) {
		return errBadPacket
	}
	for _, stream := range r.lastRun {
		if stream == original.stream {
			continue
		}
		if err := to(stream, original.frame); err != nil {
			return err
		}
	}
	return nil
}

func (r *repeated) readRun(steps []byte) (ok bool) {
	if len(steps) > 0 {
		r.lastRun = r.lastRun[:0]
	}
	for stream := uint64(0); len(steps) > 0; {
		step, n := binary.Uvarint(steps)
		if n <= 0 || len(r.lastRun) == maxRun {
			return false
		}
		stream += step
		r.lastRun = append(r.lastRun, stream)
		steps = steps[n:]
	}
	return true
}
