package uplink

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// frameOverhead is what TLS and the WebSocket add to a frame that travels alone.
const frameOverhead = 28

// Stream is one conversation with the cloud. It ends with its connection.
type Stream struct {
	// Fixed.
	uplink       *Uplink
	session, id  uint64
	openingBytes int
	ready        chan struct{}
	arrived      func(stream uint64) time.Time

	bytes atomic.Int64

	// sendMu keeps frames from following the Cancel, which the cloud would take for a new stream.
	sendMu    sync.Mutex
	cancelled bool

	// Under the uplink's mutex.
	queue []Inbound
	lost  bool
	// unsettled is the At of the oldest frame that has been taken since the last call of Settled.
	unsettled time.Time
	// bodies is set on a forwarded request's stream.
	bodies *bodies
}

// Open sends a stream's first frame. If it fails, nothing was sent.
func (u *Uplink) Open(ctx context.Context, opening protocol.Frame) (*Stream, error) {
	if err := u.AwaitStart(ctx); err != nil {
		return nil, err
	}
	s, frame, err := u.add(opening)
	if err == nil {
		s.send(frame, nil)
	}
	return s, err
}

// AwaitStart waits for the outcome of the node's first attempt to connect.
func (u *Uplink) AwaitStart(ctx context.Context) error {
	if _, changed := u.State(); u.OnlineOrStarting() && !u.Online() {
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// add makes a stream, and returns the opening frame for the caller to send.
func (u *Uplink) add(opening protocol.Frame) (*Stream, protocol.Encoded, error) {
	frame := protocol.Encode(opening)
	size := frame.Size()
	if size > protocol.MaxUpstream {
		return nil, nil, fmt.Errorf("the request is %w of %d bytes", protocol.ErrTooLarge, protocol.MaxUpstream)
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if !u.state.Online() {
		return nil, nil, ErrOffline
	}
	if len(u.streams) >= maxStreams || u.openingBytes+size > maxOpeningBytes {
		return nil, nil, protocol.TooMany.Because("this node has too many requests on their way to the cloud")
	}
	u.lastStream++
	u.openingBytes += size
	s := &Stream{uplink: u, session: u.state.Session, id: u.lastStream, openingBytes: size, ready: make(chan struct{}, 1), arrived: u.state.Arrived}
	u.streams[s.id] = s
	return s, frame, nil
}

func (s *Stream) put(m Inbound) {
	// A body is bounded by its credit. If it counted as unread, one slow client could hold back the whole link.
	if s.bodies != nil && s.bodies.take(m.Frame) {
		m.Taken()
		return
	}
	s.queue = append(s.queue, m)
	signal(s.ready)
}

// divert has the frames of a request's bodies go to them, unless the stream is lost already.
func (s *Stream) divert(to *bodies) bool {
	s.uplink.mu.Lock()
	defer s.uplink.mu.Unlock()
	s.bodies = to
	return !s.lost
}

func (s *Stream) lose() {
	s.lost = true
	signal(s.ready)
	if s.bodies != nil {
		s.bodies.fail(ErrOffline)
	}
}

// Send sends a further frame.
func (s *Stream) Send(f protocol.Frame) { s.send(protocol.Encode(f), nil) }

func (s *Stream) send(frame protocol.Encoded, sent chan<- struct{}) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	if s.cancelled {
		return
	}
	s.bytes.Add(int64(len(frame) + frameOverhead))
	s.uplink.send(Outbound{Session: s.session, Stream: s.id, Frame: frame, Sent: sent})
}

// Bytes is about what the frames sent and taken so far have cost on the link.
func (s *Stream) Bytes() int64 { return s.bytes.Load() }

// Settled says that the frames taken so far have had their effect.
func (s *Stream) Settled() {
	s.uplink.mu.Lock()
	defer s.uplink.mu.Unlock()
	s.unsettled = time.Time{}
}

// CurrentAt returns a time before which the cloud had nothing for the stream that has not been settled.
func (s *Stream) CurrentAt() time.Time {
	at, u := s.arrived(s.id), s.uplink
	notAfter := func(limit time.Time) {
		if !limit.IsZero() && limit.Before(at) {
			at = limit
		}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	notAfter(s.unsettled)
	if len(s.queue) > 0 {
		notAfter(s.queue[0].At)
	}
	if u.state.Cluster == ClusterDown {
		notAfter(u.clusterDownAt)
	}
	return at
}

// Ready signals that TryNext may have something new.
func (s *Stream) Ready() <-chan struct{} { return s.ready }

// TryNext returns the next frame, or nil if none has come. A Refusal comes as the error.
func (s *Stream) TryNext() (protocol.Frame, error) {
	s.uplink.mu.Lock()
	defer s.uplink.mu.Unlock()
	if len(s.queue) == 0 {
		if s.lost {
			return nil, ErrOffline
		}
		return nil, nil
	}
	m := s.queue[0]
	s.queue[0], s.queue = Inbound{}, s.queue[1:]
	m.Taken()
	s.bytes.Add(int64(m.Size + frameOverhead))
	if s.unsettled.IsZero() {
		s.unsettled = m.At
	}
	if refusal, ok := m.Frame.(*protocol.Refusal); ok {
		return nil, refusal
	}
	return m.Frame, nil
}

// Expect waits for the next frame, which must be a T.
func Expect[T protocol.Frame](ctx context.Context, s *Stream) (expected T, err error) {
	for {
		frame, err := s.TryNext()
		if err != nil {
			return expected, err
		}
		if frame != nil {
			expected, ok := frame.(T)
			if !ok {
				return expected, fmt.Errorf("the cloud sent %T in place of %T", frame, expected)
			}
			return expected, nil
		}
		select {
		case <-s.ready:
		case <-ctx.Done():
			return expected, context.Cause(ctx)
		}
	}
}

// Close ends the stream.
func (s *Stream) Close() {
	u := s.uplink
	u.mu.Lock()
	for _, m := range s.queue {
		m.Taken()
	}
	open := !s.lost
	if s.queue, s.lost = nil, true; open {
		delete(u.streams, s.id)
		u.openingBytes -= s.openingBytes
	}
	u.mu.Unlock()
	if open {
		s.cancel()
	}
}

func (s *Stream) cancel() {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	s.cancelled = true
	s.uplink.send(Outbound{Session: s.session, Stream: s.id, Frame: cancelFrame, Closes: true})
}

var cancelFrame = protocol.Encode(&protocol.Cancel{})
