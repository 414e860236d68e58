package hub

import (
	"context"
	"crypto/x509"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/singleflight"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/internal/resume"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// session is one connection of one node.
type session struct {
	// Fixed.
	hub     *Hub
	id      uint64
	node    string
	machine Machine
	since   time.Time
	conn    *link.Conn
	line    *post.Line
	stop    context.CancelCauseFunc
	// review runs checkStanding.
	review *time.Timer
	asking singleflight.Group

	// standingMu is held by whoever may change cert.
	standingMu sync.Mutex
	cert       atomic.Pointer[x509.Certificate]

	mu      sync.Mutex
	streams streamTable
}

func newSession(h *Hub, id uint64, cert *x509.Certificate, ws *websocket.Conn, machine Machine, repeats bool) *session {
	s := &session{hub: h, id: id, node: cert.Subject.CommonName, machine: machine, since: time.Now(), streams: streamTable{open: map[uint64]streamState{}}}
	s.cert.Store(cert)
	s.line = h.Office.Open(s.node, s.notify)
	s.conn = link.New(ws, link.Options{
		ReceiveLimit: protocol.MaxUpstream, SendLimit: protocol.MaxDownstream, Receive: s.receive, Count: h.count, TellsDelays: true, SendsRepeats: repeats,
	})
	return s
}

func (s *session) run(ctx context.Context) error {
	err := s.conn.Run(ctx)
	s.line.Close()
	s.mu.Lock()
	streams := s.streams.open
	s.streams = streamTable{}
	s.mu.Unlock()
	for stream := range streams {
		s.hub.Controller.Send(s.upstream(stream, &protocol.Cancel{}))
	}
	return err
}

func (s *session) upstream(stream uint64, frame protocol.Frame) exchange.Upstream {
	return exchange.Upstream{From: exchange.Address{Session: s.id, Stream: stream}, Node: s.node, Frame: frame}
}

func (s *session) receive(stream uint64, encoded protocol.Encoded) error {
	// A frame from a later release stays nil, and the stream that it opens is refused.
	frame, err := protocol.Decode(encoded, protocol.MaxUpstream)
	if err != nil && !errors.Is(err, protocol.ErrUnknownFrame) {
		return err
	}
	if stream == protocol.NoticeStream {
		s.line.Receive(frame)
		return nil
	}
	if resumed, is := frame.(*protocol.Resume); is {
		return s.resume(resumed)
	}
	return s.take(s.upstream(stream, frame), encoded.Size())
}

func (s *session) resume(resumed *protocol.Resume) error {
	for _, stream := range resumed.Cancels {
		if err := s.take(s.upstream(stream, &protocol.Cancel{}), 0); err != nil {
			return err
		}
	}
	openings, err := resume.Unpack(resumed, func(body []byte) []byte { return s.hub.Signature(s.node, body) })
	if err != nil {
		return err
	}
	for _, o := range openings {
		if o.Stream <= protocol.NoticeStream {
			return errors.New("the node opened a stream that is not its own")
		}
		m := s.upstream(o.Stream, o.Frame)
		m.Resumed = true
		if err := s.take(m, o.Size); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) take(m exchange.Upstream, size int) (err error) {
	s.mu.Lock()
	m.Opens, err = s.streams.received(m.From.Stream, m.Frame, size)
	if _, cancel := m.Frame.(*protocol.Cancel); cancel {
		s.conn.Drop(m.From.Stream)
	}
	s.mu.Unlock()
	if err == nil {
		s.hub.Controller.Send(m)
	}
	return err
}

var fellBehind = protocol.Encode(&protocol.Refusal{Reason: protocol.Interrupted, Message: "the node fell too far behind"})

// queue returns how long the frame may wait before it is flushed.
func (s *session) queue(stream uint64, d *exchange.Delivery) (wait time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	state, open := s.streams.open[stream]
	if stream != protocol.NoticeStream && (!open || state.muted) {
		return protocol.HeartbeatInterval
	}
	wait = s.streams.sent(stream, d.Frame)
	shared := state.view && d.Sent == nil
	shed := s.conn.Queue(stream, link.Parcel{Frame: d.Frame, Sent: d.Sent, Shared: shared})
	for ; shed != 0; shed = s.conn.Send(shed, fellBehind, nil) {
		if shed == protocol.NoticeStream { // which has no catching up
			s.stop(link.ErrBacklog)
			return 0
		}
		klog.V(1).InfoS("A node fell behind and will catch up by difference", "node", s.node)
		s.hub.dropped(link.DropBacklog)
		s.streams.mute(shed)
	}
	if d.Last {
		s.streams.mute(stream)
	}
	if !shared {
		return 0
	}
	return wait
}

func (s *session) notify(frame protocol.Encoded) {
	s.conn.Flush(s.queue(protocol.NoticeStream, &exchange.Delivery{Frame: frame}))
}
