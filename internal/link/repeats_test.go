package link

import (
	"bytes"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// repeating is a sender's queue and a receiver, without a connection between them.
type repeating struct {
	queue     sendQueue
	frames    assembler
	receiver  *Conn
	sent, got map[uint64][]protocol.Encoded
}

func newRepeating() *repeating {
	const limit = 60_000
	r := &repeating{
		queue:  sendQueue{lanes: map[uint64]*lane{}, maxBegun: limit, repeats: &repeater{}},
		frames: assembler{limit: limit, partial: map[uint64][]byte{}},
		sent:   map[uint64][]protocol.Encoded{}, got: map[uint64][]protocol.Encoded{},
	}
	r.receiver = &Conn{options: Options{TakesRepeats: true, Receive: func(stream uint64, frame protocol.Encoded) error {
		r.got[stream] = append(r.got[stream], frame)
		return nil
	}}}
	return r
}

func (r *repeating) push(parcel Parcel, streams ...uint64) {
	for _, stream := range streams {
		r.queue.push(stream, queued{Parcel: parcel})
		r.sent[stream] = append(r.sent[stream], parcel.Frame)
	}
}

func (r *repeating) carry(t rapid.TB) int {
	packet := r.queue.fill(nil)
	if err := r.frames.feed(packet, r.receiver.deliver); err != nil || len(packet) > maxPacket {
		t.Fatalf("a packet of %d bytes: %v", len(packet), err)
	}
	return len(packet)
}

// drain returns the bytes that it takes.
func (r *repeating) drain(t rapid.TB) (total int) {
	t.Helper()
	for size := r.carry(t); size > 0; size = r.carry(t) {
		total += size
	}
	for stream, frames := range r.sent {
		if !slices.EqualFunc(r.got[stream], frames, func(a, b protocol.Encoded) bool { return bytes.Equal(a, b) }) {
			t.Fatalf("stream %d got %d of %d frames, or others", stream, len(r.got[stream]), len(frames))
		}
	}
	return total
}

func streamsFrom(first uint64, count int) (streams []uint64) {
	for i := range uint64(count) {
		streams = append(streams, first+i)
	}
	return streams
}

func TestRepeatsKeepEachStreamWholeAndInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := newRepeating()
		for range rapid.IntRange(1, 40).Draw(t, "events") {
			frame := bytes.Repeat([]byte{rapid.ByteRange(1, 3).Draw(t, "content")}, rapid.SampledFrom([]int{1, 100, 8100, 30_000}).Draw(t, "size"))
			audience := streamsFrom(rapid.SampledFrom([]uint64{2, 3, 5, 1 << 60}).Draw(t, "first"), rapid.IntRange(1, 4).Draw(t, "streams"))
			if len(frame) <= 100 && rapid.IntRange(0, 9).Draw(t, "crowd") == 0 {
				audience = streamsFrom(2, 2*maxRun)
			}
			r.push(Parcel{Frame: frame, Shared: rapid.IntRange(0, 5).Draw(t, "shared") > 0}, audience...)
			if rapid.Bool().Draw(t, "carry") {
				r.carry(t)
			}
		}
		r.drain(t)
	})
}

func TestSharedFrameCrossesOnceWhateverItsSize(t *testing.T) {
	r := newRepeating()
	for i, size := range []int{60, 60, 50_000} {
		r.push(Parcel{Frame: bytes.Repeat([]byte{byte(i + 1)}, size), Shared: true}, streamsFrom(200, 20)...)
		if extra, most := r.drain(t)-size, []int{30, 8, 40}[i]; extra > most {
			t.Errorf("frame %d takes %d bytes more for twenty streams", i, extra)
		}
	}
}

func TestFrameIsRepeatedForAStreamThatComesALittleLaterAndThenLetGo(t *testing.T) {
	r := newRepeating()
	parcel := Parcel{Frame: bytes.Repeat([]byte{1}, 1000), Shared: true}
	r.push(parcel, 2)
	r.drain(t)
	r.push(parcel, 3)
	if size := r.drain(t); size > 10 {
		t.Errorf("the second stream takes %d bytes", size)
	}
	r.queue.repeats.recent.forget(time.Now())
	if kept := r.queue.repeats.recent; kept.frames != nil || kept.bytes != 0 {
		t.Errorf("%d frames are kept", len(kept.frames))
	}
}

func TestCallersBytesAreNeverRepeated(t *testing.T) {
	r := newRepeating()
	r.push(Parcel{Frame: bytes.Repeat([]byte{1}, 100)}, 2, 3)
	r.push(Parcel{Frame: bytes.Repeat([]byte{1}, 100), Shared: true}, 4)
	if size := r.drain(t); size < 300 {
		t.Errorf("%d bytes tell that they are equal", size)
	}
}

func TestRepeatOfNothingIsRefused(t *testing.T) {
	for _, message := range [][]byte{{controlRepeat}, {controlRepeat, 0, 2}} {
		if newRepeating().receiver.deliver(controlStream, message) == nil {
			t.Errorf("%x is taken", message)
		}
	}
}
