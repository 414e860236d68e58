// Package hub is the node's end of the link. It joins, dials and redials the
// cloud, and passes frames between the link and the bus.
package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/post"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	attemptTimeout = maxPause
	rivalLogEvery  = 10 * time.Minute
	// maxUnread bounds the frames that are received and not yet taken. Beyond it, the cloud is held back.
	maxUnread = 8 << 20
)

// Options are a hub's settings.
type Options struct {
	Addresses []string
	NodeName  string
	Dir       *datadir.Dir
	Dial      Dialer
	// Trace, if not nil, returns the context for one attempt to connect to one of Addresses.
	Trace func(ctx context.Context, address string) context.Context
	// Credentials returns what to join with. It is asked only while the node has no identity that the cloud takes.
	Credentials func() ([]identity.Credential, error)
	// HasViews says that the node has something to serve, even without an identity.
	HasViews bool
	// Deliver sends to the metaserver's inbox.
	Deliver func(uplink.Inbound)
	// Carried hears about what each stream's frames have cost.
	Carried func(session, stream uint64, bytes int)
	// Office gets the messages for a host's modules.
	Office   *post.Office
	Registry prometheus.Registerer
}

// Hub keeps the node connected.
type Hub struct {
	// Fixed.
	options  Options
	instance string
	count    func(received, sent int)
	dropped  func(link.DropReason)
	unread   *semaphore.Weighted
	// damage is why a node that had joined started without an identity.
	damage error

	// Owned by Run.
	lastSession uint64
	lastProblem string

	current atomic.Pointer[session]
	// node is nil until the node has joined.
	node atomic.Pointer[identity.Node]
}

type session struct {
	id   uint64
	conn *link.Conn
	line *post.Line
	stop context.CancelCauseFunc
}

// New loads the node's identity, and fails if a new node has no credential. One that has lost its identity serves on.
func New(options Options) (*Hub, error) {
	node, damage := identity.Load(options.Dir, options.NodeName)
	if node == nil && damage == nil && options.HasViews {
		damage = fmt.Errorf("%w: node.crt is missing, so it needs a new join token", identity.ErrDamaged)
	}
	switch {
	case errors.Is(damage, identity.ErrDamaged):
		klog.ErrorS(damage, "The node serves what it has, and cannot connect until it has joined again")
	case damage != nil:
		return nil, damage
	case node == nil:
		if _, err := options.Credentials(); err != nil {
			return nil, fmt.Errorf("this node has not joined yet: %w", err)
		}
	}
	h := &Hub{
		options: options, instance: rand.Text(), damage: damage,
		count: link.CountBytes(options.Registry, "metarelay_edge"), unread: semaphore.NewWeighted(maxUnread),
	}
	h.dropped = link.CountDrops(options.Registry, "metarelay_edge")
	h.node.Store(node)
	options.Office.Handle(protocol.RivalModule, reportRival())
	return h, nil
}

func reportRival() post.Handler {
	seldom := &rate.Sometimes{Interval: rivalLogEvery}
	return func(_ context.Context, _ string, address []byte) {
		seldom.Do(func() {
			klog.ErrorS(nil, "The cloud says that another machine uses this node's name; this one keeps the link", "address", string(address))
		})
	}
}

// Health returns an error while the node lacks an identity that it once had.
func (h *Hub) Health() error {
	if h.node.Load() != nil {
		return nil
	}
	return h.damage
}

// Joined returns an error until the node has had an identity.
func (h *Hub) Joined() error {
	if h.node.Load() == nil && h.damage == nil {
		return errors.New("the node has not joined yet")
	}
	return nil
}

// Expires returns when the node's certificate does, or the zero time.
func (h *Hub) Expires() time.Time {
	if node := h.node.Load(); node != nil {
		return node.Certificate.Leaf.NotAfter
	}
	return time.Time{}
}

// Handle takes a message from the hub's inbox. One for an earlier connection is dropped.
func (h *Hub) Handle(m uplink.Outbound) {
	s := h.current.Load()
	switch {
	case s == nil || s.id != m.Session:
	case m.Frame == nil:
		s.conn.Probe()
	default:
		if m.Closes {
			s.conn.Drop(m.Stream)
		}
		s.send(m.Stream, link.Parcel{Frame: m.Frame, Sent: m.Sent}, m.Within)
	}
}

func (s *session) send(stream uint64, parcel link.Parcel, within time.Duration) {
	if s.conn.Queue(stream, parcel) != 0 {
		s.stop(link.ErrBacklog)
	}
	s.conn.Flush(within)
}

// Send sends a message to a controller in the cloud, and waits for its receipt.
func (h *Hub) Send(ctx context.Context, controller string, content []byte) error {
	var line *post.Line
	if s := h.current.Load(); s != nil {
		line = s.line
	}
	return line.Send(ctx, controller, content)
}

// Run connects until ctx ends. It fails only if a new node is refused an identity.
func (h *Hub) Run(ctx context.Context) error {
	plan := newSchedule(len(h.options.Addresses))
	for ctx.Err() == nil {
		address, began := h.options.Addresses[plan.turn], time.Now()
		var next time.Time
		switch dialed, err := h.connect(ctx, address); {
		case err == nil:
			connected := time.Now()
			h.serve(ctx, address, dialed)
			next = plan.afterLink(began, connected, time.Now())
		case h.Joined() != nil && Refused(err):
			return fmt.Errorf("cannot join the cloud at %s: %w", address, err)
		case ctx.Err() == nil:
			h.report(address, err)
			// The node is offline only when no address is left to try.
			if next = plan.afterFailure(began); !next.IsZero() {
				h.options.Deliver(uplink.Inbound{State: &uplink.State{Problem: err.Error(), Refused: Refused(err), NameInUse: nameInUse(err)}})
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(time.Until(next)):
		}
	}
	return nil
}

// report logs a problem once, not at each attempt.
func (h *Hub) report(address string, err error) {
	if problem := fmt.Sprintf("%T", err); problem != h.lastProblem || klog.V(1).Enabled() {
		h.lastProblem = problem
		klog.ErrorS(err, "Cannot connect to the cloud; trying on", "address", address)
	}
}

func (h *Hub) connect(ctx context.Context, address string) (*connection, error) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	if h.options.Trace != nil {
		ctx = h.options.Trace(ctx, address)
	}
	refusal := h.Health()
	if h.node.Load() != nil {
		dialed, err := h.dial(ctx, address)
		if !Refused(err) {
			return dialed, err
		}
		refusal = err
	}
	err := h.join(ctx, address)
	if err != nil && refusal != nil {
		return nil, needsToken(refusal, err)
	}
	if err != nil {
		return nil, err
	}
	klog.InfoS("Joined the cloud", "address", address, "node", h.options.NodeName)
	return h.dial(ctx, address)
}

func (h *Hub) serve(ctx context.Context, address string, dialed *connection) {
	h.lastSession++
	h.lastProblem = ""
	s := &session{id: h.lastSession}
	running, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	announce := func(stalled bool) {
		h.options.Deliver(uplink.Inbound{State: &uplink.State{
			Session: s.id, Address: address, Features: dialed.features, Trip: dialed.trip, Stalled: stalled, Heard: s.conn.Heard(), Arrived: s.conn.Arrived,
		}})
	}
	s.stop, s.conn = stop, link.New(dialed.ws, link.Options{
		ReceiveLimit: protocol.MaxDownstream, SendLimit: protocol.MaxUpstream, Count: h.count, Stalled: announce, AsksDelays: true, TakesRepeats: true,
		Carried: func(stream uint64, bytes int) { h.options.Carried(s.id, stream, bytes) },
		Receive: func(stream uint64, frame protocol.Encoded) error { return h.receive(running, s, stream, frame) },
	})
	s.line = h.options.Office.Open("cloud", func(frame protocol.Encoded) { s.send(protocol.NoticeStream, link.Parcel{Frame: frame}, 0) })
	h.current.Store(s)
	klog.InfoS("Connected to the cloud", "address", address)
	announce(false)
	err := s.conn.Run(running)
	h.current.Store(nil)
	s.line.Close()
	h.dropped(link.ReasonOf(err))
	h.options.Deliver(uplink.Inbound{State: &uplink.State{Heard: s.conn.Heard(), Problem: err.Error()}})
	if ctx.Err() == nil {
		klog.InfoS("Lost the link to the cloud", "address", address, "cause", err.Error())
	}
}

func (h *Hub) receive(ctx context.Context, s *session, stream uint64, encoded protocol.Encoded) error {
	// The constant stands for what a small frame costs once decoded.
	weight := int64(min(encoded.Size()+256, maxUnread))
	if err := h.unread.Acquire(ctx, weight); err != nil {
		return err
	}
	taken := func() { h.unread.Release(weight) }
	frame, err := protocol.Decode(encoded, protocol.MaxDownstream)
	if err != nil {
		taken()
		if errors.Is(err, protocol.ErrUnknownFrame) {
			return nil
		}
		return err
	}
	if s.line.Receive(frame) {
		taken()
		return nil
	}
	if renewal, ok := frame.(*protocol.Renewal); ok {
		taken()
		// The cloud sends another on the next connection.
		if err := h.adopt(renewal.Certificate, h.node.Load().CA); err != nil {
			klog.ErrorS(err, "Cannot store the node's renewed certificate")
		}
		return nil
	}
	h.options.Deliver(uplink.Inbound{Stream: stream, Frame: frame, Size: len(encoded), At: s.conn.Arrived(stream), Taken: taken})
	return nil
}
