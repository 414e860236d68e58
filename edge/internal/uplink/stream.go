package uplink

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/edge/internal/usage"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// frameOverhead is what TLS and the WebSocket add to a frame that travels alone.
const frameOverhead = 28

// idleWait is how long a frame that nobody waits for may wait for another's packet. A heartbeat would take one by then.
const idleWait = protocol.HeartbeatInterval

// Stream is one conversation with the cloud. It ends with its connection.
type Stream struct {
	// Fixed.
	uplink       *Uplink
	session, id  uint64
	openingBytes int
	ready        chan struct{}
	arrived      func(stream uint64) time.Time
	// view says that it was opened with a Subscribe, which had this digest.
	view   bool
	digest protocol.Digest
	// resumer is set if that has opened it.
	resumer *resumer

	bytes atomic.Int64

	// sendMu keeps frames from following the Cancel, which the cloud would take for a new stream.
	sendMu    sync.Mutex
	cancelled bool

	// Under the uplink's mutex.
	account usage.Account
	queue   []Inbound
	lost    bool
	// answered says that a frame has come, and over that no more will.
	answered, over bool
	// unsettled is the At of the oldest frame that has been taken since the last call of Settled.
	unsettled time.Time
	// bodies is set on a forwarded request's stream.
	bodies *bodies
}

func (s *Stream) put(m Inbound) {
	s.noteAnswer()
	switch frame := m.Frame.(type) {
	case *protocol.Live:
		frame.Digest = s.unabridge(frame.Digest, frame.Same)
	case *protocol.Commit:
		frame.Digest = s.unabridge(frame.Digest, frame.Same)
	case *protocol.Body:
		s.over = frame.End && s.bodies != nil && !s.bodies.uploads
	case *protocol.Refusal:
		s.over = true
	}
	// A body is bounded by its credit. If it counted as unread, one slow client could hold back the whole link.
	if s.bodies != nil && s.bodies.take(m.Frame) {
		m.Taken()
		return
	}
	s.queue = append(s.queue, m)
	signal(s.ready)
}

func (s *Stream) unabridge(digest protocol.Digest, same bool) protocol.Digest {
	if same {
		return s.digest
	}
	return digest
}

// noteAnswer needs the uplink's mutex held.
func (s *Stream) noteAnswer() {
	if s.view && !s.answered {
		s.uplink.subscribing--
	}
	s.answered = true
}

// quiet says that the stream is open, and that nothing is left to read.
func (s *Stream) quiet() bool {
	s.uplink.mu.Lock()
	defer s.uplink.mu.Unlock()
	return !s.lost && !s.over && len(s.queue) == 0
}

// chargeTo is for a channel's next request. Its caller may have become known since the last.
func (s *Stream) chargeTo(account usage.Account) {
	s.uplink.mu.Lock()
	defer s.uplink.mu.Unlock()
	s.account = account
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

// next waits for a frame.
func (s *Stream) next(ctx context.Context) (protocol.Frame, error) {
	for {
		if frame, err := s.TryNext(); frame != nil || err != nil {
			return frame, err
		}
		select {
		case <-s.ready:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// Expect waits for the next frame, which must be a T.
func Expect[T protocol.Frame](ctx context.Context, s *Stream) (expected T, err error) {
	frame, err := s.next(ctx)
	if err != nil {
		return expected, err
	}
	expected, ok := frame.(T)
	if !ok {
		return expected, fmt.Errorf("the cloud sent %T in place of %T", frame, expected)
	}
	return expected, nil
}

// Close ends the stream.
func (s *Stream) Close() { s.close(false) }

// closeIdle is Close for a stream on which the cloud has nothing left to do, and so need not hear of it at once.
func (s *Stream) closeIdle() { s.close(true) }

func (s *Stream) close(idle bool) {
	u := s.uplink
	u.mu.Lock()
	for _, m := range s.queue {
		m.Taken()
	}
	open, unanswered := !s.lost, !s.answered
	var within time.Duration
	if idle || s.over {
		within = idleWait
	}
	if s.queue, s.lost = nil, true; open {
		s.noteAnswer()
		delete(u.streams, s.id)
		u.openingBytes -= s.openingBytes
	}
	u.mu.Unlock()
	if open {
		s.cancel(unanswered, within)
	}
}

func (s *Stream) cancel(unanswered bool, within time.Duration) {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	s.cancelled = true
	if unanswered && s.resumer != nil {
		s.resumer.cancel(s.id, within)
		return
	}
	s.uplink.send(Outbound{Session: s.session, Stream: s.id, Frame: cancelFrame, Closes: true, Within: within})
}

var cancelFrame = protocol.Encode(&protocol.Cancel{})
