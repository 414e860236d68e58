package link

import (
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
	// begun is the total length of the frames that are partly sent, and which
	// the peer must hold. It stays within maxBegun.
	begun, maxBegun int
}

type lane struct {
	stream uint64
	frames []queued
	offset int // how much of frames[0] is sent
	size   int
}

type queued struct {
	frame protocol.Encoded
	sent  chan<- struct{}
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
	q.resize(l, len(frame.frame)+frameOverhead)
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
	size := l.size - len(waiting[len(waiting)-1].frame)
	if l.offset > 0 {
		size -= len(l.frames[0].frame)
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
		q.resize(l, -len(f.frame)-frameOverhead)
	}
	if l.frames = slices.Clone(l.frames[:l.kept()]); len(l.frames) == 0 {
		delete(q.lanes, stream)
		q.turns = slices.DeleteFunc(q.turns, func(other *lane) bool { return other == l })
	}
}

// fill appends fragments to a packet until it is full or nothing can be sent.
func (q *sendQueue) fill(packet []byte) []byte {
	for passed := 0; passed < len(q.turns); {
		room := maxPacket - len(packet) - maxFragmentHead
		if room <= 0 {
			break
		}
		l := q.turns[0]
		q.turns[0], q.turns = nil, q.turns[1:]
		if size := len(l.frames[0].frame); l.offset == 0 && size > room && q.begun > 0 && q.begun+size > q.maxBegun {
			passed++
		} else {
			packet, passed = q.cut(l, packet, room), 0
		}
		if len(l.frames) > 0 {
			q.turns = append(q.turns, l)
		} else {
			delete(q.lanes, l.stream)
		}
	}
	return packet
}

func (q *sendQueue) cut(l *lane, packet []byte, room int) []byte {
	head := l.frames[0]
	rest := head.frame[l.offset:]
	if len(rest) > room {
		if l.offset == 0 {
			q.begun += len(head.frame)
		}
		l.offset += room
		return appendFragment(packet, l.stream, rest[:room], true)
	}
	if l.offset > 0 {
		q.begun -= len(head.frame)
	}
	l.frames[0], l.frames, l.offset = queued{}, l.frames[1:], 0
	q.resize(l, -len(head.frame)-frameOverhead)
	if head.sent != nil {
		close(head.sent)
	}
	return appendFragment(packet, l.stream, rest, false)
}

func appendFragment(packet []byte, stream uint64, data []byte, more bool) []byte {
	head := uint64(len(data)) << 1
	if more {
		head |= 1
	}
	return append(binary.AppendUvarint(binary.AppendUvarint(packet, stream), head), data...)
}
