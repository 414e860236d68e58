package link

import (
	"bytes"
	"encoding/binary"
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// frameOverhead is roughly what a queued frame costs besides its bytes.
const frameOverhead = 64

// sendQueue holds frames by stream, and cuts them into fragments so that the
// streams take turns. It is not safe for concurrent use.
type sendQueue struct {
	lanes map[uint64]*lane
	turns []*lane // the lanes, in the order in which they are served
	size  int
	// partial has the lanes whose frames are partly sent. begun is the total length
	// of those, which the peer must hold. It stays within maxBegun.
	partial         []*lane
	begun, maxBegun int
	// repeats is nil if the peer takes none.
	repeats *repeater
}

type lane struct {
	stream uint64
	frames []queued
	offset int // how much of frames[0] is sent
	size   int
}

// Parcel is a frame on its way out.
type Parcel struct {
	Frame protocol.Encoded
	// Sent, if not nil, is closed when the frame has left the queue.
	Sent chan<- struct{}
	// Shared says that other streams may get the same frame, and that no caller has chosen its bytes. It may then cross once for all.
	Shared bool
}

type queued struct {
	Parcel
	since time.Time
}

func (q *sendQueue) push(stream uint64, frame queued) {
	l := q.lanes[stream]
	if l == nil {
		l = &lane{stream: stream}
		q.lanes[stream] = l
		q.turns = append(q.turns, l)
	}
	l.frames = append(l.frames, frame)
	q.resize(l, len(frame.Frame)+frameOverhead)
}

func (q *sendQueue) resize(l *lane, by int) {
	l.size += by
	q.size += by
}

// backlog is the size of what drop would remove, less the newest frame: a single
// large frame is no sign of falling behind.
func (l *lane) backlog() int {
	waiting := l.frames[l.kept():]
	if len(waiting) < 2 {
		return 0
	}
	size := l.size - len(waiting[len(waiting)-1].Frame)
	if l.offset > 0 {
		size -= len(l.frames[0].Frame)
	}
	return size
}

// kept counts the frames that must go out whole, as the peer has a part.
func (l *lane) kept() int { return min(l.offset, 1) }

// longest returns the lane with the largest backlog, if the backlogs together are over limit.
func (q *sendQueue) longest(limit int) *lane {
	if q.size <= limit {
		return nil
	}
	var longest *lane
	total := 0
	for _, l := range q.turns {
		if l.stream == protocol.NoticeStream {
			if l.backlog() > maxNotices {
				return l
			}
			continue
		}
		total += l.backlog()
		if longest == nil || l.backlog() > longest.backlog() {
			longest = l
		}
	}
	if total <= limit {
		return nil
	}
	return longest
}

func (q *sendQueue) drop(stream uint64) {
	l := q.lanes[stream]
	if l == nil {
		return
	}
	for _, f := range l.frames[l.kept():] {
		q.resize(l, -len(f.Frame)-frameOverhead)
	}
	if l.frames = slices.Clone(l.frames[:l.kept()]); len(l.frames) == 0 {
		delete(q.lanes, stream)
		q.turns = slices.DeleteFunc(q.turns, func(other *lane) bool { return other == l })
	}
}

// fill appends fragments to a packet until it is full or nothing can be sent.
func (q *sendQueue) fill(packet []byte) []byte {
	for passed := 0; passed < len(q.turns) && q.room(packet) > 0; {
		l := q.turns[0]
		q.turns[0], q.turns = nil, q.turns[1:]
		var served bool
		packet, served = q.serve(l, packet)
		passed++
		if served {
			passed = 0
		}
		if len(l.frames) > 0 {
			q.turns = append(q.turns, l)
		} else {
			delete(q.lanes, l.stream)
		}
	}
	if q.repeats == nil {
		return packet
	}
	if q.size == 0 {
		q.repeats.recent.forget(time.Now().Add(-keepRecent))
	}
	return q.repeats.endRun(packet)
}

func (q *sendQueue) room(packet []byte) int {
	room := maxPacket - len(packet) - maxFragmentHead
	if q.repeats != nil {
		room -= q.repeats.reserved()
	}
	return room
}

// serve gives a lane its turn, unless its frame must wait for one that has begun.
func (q *sendQueue) serve(l *lane, packet []byte) (_ []byte, served bool) {
	head, room := l.frames[0], q.room(packet)
	mayRepeat := q.repeats != nil && head.Shared && l.offset == 0
	if mayRepeat {
		if back, found := q.repeats.recent.find(l.stream, head.Frame); found {
			q.pop(l)
			return q.repeats.repeat(packet, l.stream, back), true
		}
	}
	overLimit := l.offset == 0 && len(head.Frame) > room && q.begun+len(head.Frame) > q.maxBegun
	if q.begun > 0 && (overLimit || mayRepeat && q.hasBegun(head.Frame)) {
		return packet, false
	}
	if q.repeats != nil {
		packet = q.repeats.endRun(packet)
	}
	return q.cut(l, packet, room), true
}

func (q *sendQueue) hasBegun(frame protocol.Encoded) bool {
	return len(frame) <= maxRepeated && slices.ContainsFunc(q.partial, func(l *lane) bool { return bytes.Equal(l.frames[0].Frame, frame) })
}

func (q *sendQueue) cut(l *lane, packet []byte, room int) []byte {
	head := l.frames[0]
	rest := head.Frame[l.offset:]
	if len(rest) > room {
		if l.offset == 0 {
			q.begun += len(head.Frame)
			q.partial = append(q.partial, l)
		}
		l.offset += room
		return appendFragment(packet, l.stream, rest[:room], true)
	}
	if l.offset > 0 {
		q.begun -= len(head.Frame)
		q.partial = slices.DeleteFunc(q.partial, func(other *lane) bool { return other == l })
	}
	q.pop(l)
	if q.repeats != nil {
		crossed := recentFrame{stream: l.stream, size: len(head.Frame), sentAt: time.Now()}
		if head.Shared {
			crossed.frame = head.Frame
		}
		q.repeats.recent.add(crossed)
	}
	return appendFragment(packet, l.stream, rest, false)
}

func (q *sendQueue) pop(l *lane) {
	head := l.frames[0]
	l.frames[0], l.frames, l.offset = queued{}, l.frames[1:], 0
	q.resize(l, -len(head.Frame)-frameOverhead)
	if head.Sent != nil {
		close(head.Sent)
	}
}

func appendFragment(packet []byte, stream uint64, data []byte, more bool) []byte {
	head := uint64(len(data)) << 1
	if more {
		head |= 1
	}
	return append(binary.AppendUvarint(binary.AppendUvarint(packet, stream), head), data...)
}
