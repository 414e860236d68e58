package hub

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/singleflight"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxOpeningBytes bounds the opening frames of a node's open streams, such as the bodies of its writes.
const maxOpeningBytes = 96 << 20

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

	mu           sync.Mutex
	streams      map[uint64]streamState
	openingBytes int
}

type streamState struct {
	openingBytes int
	// muted is set with a Refusal, which nothing may follow.
	muted bool
}

func newSession(h *Hub, id uint64, cert *x509.Certificate, ws *websocket.Conn, machine Machine) *session {
	s := &session{hub: h, id: id, node: cert.Subject.CommonName, machine: machine, since: time.Now(), streams: map[uint64]streamState{}}
	s.cert.Store(cert)
	s.line = h.Office.Open(s.node, s.notify)
	s.conn = link.New(ws, link.Options{ReceiveLimit: protocol.MaxUpstream, SendLimit: protocol.MaxDownstream, Receive: s.receive, Count: h.count, TellsDelays: true})
	return s
}

func (s *session) run(ctx context.Context) error {
	err := s.conn.Run(ctx)
	s.line.Close()
	s.mu.Lock()
	streams := s.streams
	s.streams = nil
	s.mu.Unlock()
	for stream := range streams {
		s.pass(stream, &protocol.Cancel{}, false)
	}
	return err
}

func (s *session) pass(stream uint64, frame protocol.Frame, opens bool) {
	s.hub.Controller.Send(exchange.Upstream{From: exchange.Address{Session: s.id, Stream: stream}, Node: s.node, Opens: opens, Frame: frame})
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
	opens, err := s.account(stream, frame, encoded.Size())
	if err != nil {
		return err
	}
	s.pass(stream, frame, opens)
	return nil
}

// account keeps the table of streams. A node keeps to the limits by itself, so one that does not loses its link.
func (s *session) account(stream uint64, frame protocol.Frame, size int) (opens bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	state, open := s.streams[stream]
	if _, cancel := frame.(*protocol.Cancel); cancel {
		s.openingBytes -= state.openingBytes
		delete(s.streams, stream)
		s.conn.Drop(stream)
		return false, nil
	}
	if open {
		return false, nil
	}
	if s.openingBytes += size; len(s.streams) >= protocol.MaxStreams || s.openingBytes > maxOpeningBytes {
		return false, fmt.Errorf("the node opened more than %d streams, or %d bytes of them", protocol.MaxStreams, maxOpeningBytes)
	}
	s.streams[stream] = streamState{openingBytes: size}
	return true, nil
}

var fellBehind = protocol.Encode(&protocol.Refusal{Reason: protocol.Interrupted, Message: "the node fell too far behind"})

func (s *session) send(stream uint64, d *exchange.Delivery, gather bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if state, open := s.streams[stream]; stream != protocol.NoticeStream && (!open || state.muted) {
		return
	}
	var shed uint64
	if gather {
		shed = s.conn.SendWithin(gatherTime, stream, d.Frame)
	} else {
		shed = s.conn.Send(stream, d.Frame, d.Sent)
	}
	for ; shed != 0; shed = s.conn.Send(shed, fellBehind, nil) {
		if shed == protocol.NoticeStream { // which has no catching up
			s.stop(link.ErrBacklog)
			return
		}
		klog.V(1).InfoS("A node fell behind and will catch up by difference", "node", s.node)
		s.hub.dropped(link.DropBacklog)
		s.mute(shed)
	}
	if d.Last {
		s.mute(stream)
	}
}

func (s *session) notify(frame protocol.Encoded) {
	s.send(protocol.NoticeStream, &exchange.Delivery{Frame: frame}, false)
}

func (s *session) mute(stream uint64) {
	if state, open := s.streams[stream]; open {
		state.muted = true
		s.streams[stream] = state
	}
}
