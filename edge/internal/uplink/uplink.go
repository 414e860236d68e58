// Package uplink is the metaserver's side of the bus. It knows the state of the
// link, and turns the hub's messages into streams.
package uplink

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/internal/flow"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// The node stays well within the cloud's limits, which may count a closed stream a little longer.
	maxStreams      = protocol.MaxStreams * 3 / 4
	maxOpeningBytes = 64 << 20

	// startGrace is how long requests wait for the node's first attempt to connect.
	startGrace = 3 * time.Second
	probeEvery = 500 * time.Millisecond
	// maxTrip bounds by how much a slow connection delays the first probe.
	maxTrip = time.Second
	// While the apiserver is down, callers try again and again, and the node turns them away sooner than downPatience.
	downPatience = 3 * time.Second
)

// ErrOffline means that the link is down, or has gone silent.
var ErrOffline = errors.New("the node has no link to the cloud")

// State is the state of the link.
type State struct {
	// Session numbers the connection, and is 0 if there is none.
	Session uint64
	Address string
	Features
	// Trip is about how long the connection takes there and back.
	Trip time.Duration
	// Stalled marks a connection that has not answered a probe.
	Stalled bool
	// Heard is the cloud's last sign of life before the link stalled or was lost.
	Heard time.Time
	// Problem says why there is no connection, and Refused that it is the cloud's final word on the node.
	Problem string
	Refused bool
	// NameInUse says that the problem is another machine with this node's identity.
	NameInUse bool
	Cluster   ClusterStatus
	// Arrived returns a time before which the cloud sent nothing on a stream of this connection that is still on its way.
	Arrived func(stream uint64) time.Time
}

// Features say which of the protocol's the connection's cloud has.
type Features struct{ Tunnels, Channels, Resume bool }

// ClusterStatus is what the cloud has said of the apiserver on this connection.
type ClusterStatus int

// An older cloud leaves it at ClusterUntold.
const (
	ClusterUntold ClusterStatus = iota
	ClusterUp
	ClusterDown
)

// Online says whether the cloud can be expected to answer.
func (s State) Online() bool { return s.Session != 0 && !s.Stalled }

// Reaches says whether the apiserver can be expected to answer too.
func (s State) Reaches() bool { return s.Online() && s.Cluster != ClusterDown }

// ToFirstRelease says that the cloud is of the first release. A later one names its features before it has told of the cluster.
func (s State) ToFirstRelease() bool {
	return s.Online() && s.Features == Features{} && s.Cluster == ClusterUntold
}

// patience is how long a caller waits before the link is probed. An answer that is only on its way needs no probe.
func (s State) patience() time.Duration {
	if s.Cluster == ClusterDown {
		return downPatience
	}
	return probeEvery + min(s.Trip, maxTrip)
}

// Inbound is a message from the hub: a new State, or a frame of the current connection.
type Inbound struct {
	State  *State
	Stream uint64
	Frame  protocol.Frame
	// Size is what the frame took on the link, and At a time before which the cloud had not sent it. A backlog puts that long before its arrival.
	Size int
	At   time.Time
	// Taken must be called once, when the frame no longer waits in a queue.
	Taken func()
}

// Outbound is a message for the hub: a frame or, with none, a request to probe the link.
type Outbound struct {
	Session, Stream uint64
	Frame           protocol.Encoded
	// Closes discards what the stream has not sent yet.
	Closes bool
	// Within is how long the frame may wait for another's packet.
	Within time.Duration
	// Sent, if not nil, is closed when the frame has left the hub's queue.
	Sent chan<- struct{}
}

// Uplink holds the open streams.
type Uplink struct {
	// Fixed.
	send    func(Outbound)
	windows *flow.Budget

	// The cloud's latest word on each subject.
	Documents Notice[protocol.Documents]
	Cluster   Notice[protocol.ClusterState]
	Signer    Notice[protocol.Signer]

	mu           sync.Mutex
	state        State
	starting     bool
	changed      chan struct{}
	streams      map[uint64]*Stream
	lastStream   uint64
	openingBytes int
	// subscribing counts the views that have had no answer yet.
	subscribing int
	// resumer is nil if the cloud takes no Resume.
	resumer *resumer
	// clusterDownAt is when the cloud last said so.
	clusterDownAt time.Time

	channels channels
	// wideWindows counts the responses that have a full window.
	wideWindows atomic.Int32
}

// New returns an uplink that sends to the hub's inbox.
func New(send func(Outbound)) *Uplink {
	u := &Uplink{
		send: send, windows: flow.NewBudget(tunnelWindows, tunnelWindowsEach),
		starting: true, changed: make(chan struct{}), streams: map[uint64]*Stream{},
	}
	time.AfterFunc(startGrace, func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		if u.starting {
			u.setState(u.state)
		}
	})
	return u
}

// Handle takes a message from the metaserver's inbox. It never blocks.
func (u *Uplink) Handle(m Inbound) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if m.State != nil {
		state := *m.State
		if state.Session == u.state.Session {
			state.Cluster = u.state.Cluster
		}
		u.setState(state)
		return
	}
	if s := u.streams[m.Stream]; s != nil {
		s.put(m)
		return
	}
	m.Taken()
	if m.Stream == protocol.NoticeStream {
		u.note(m.Frame)
	}
}

func (u *Uplink) note(frame protocol.Frame) {
	switch notice := frame.(type) {
	case *protocol.Documents:
		u.Documents.set(notice)
	case *protocol.Signer:
		u.Signer.set(notice)
	case *protocol.ClusterState:
		u.Cluster.set(notice)
		state := u.state
		state.Cluster = ClusterUp
		if notice.Down {
			state.Cluster = ClusterDown
		}
		if notice.Down && u.state.Cluster != ClusterDown {
			u.clusterDownAt = time.Now()
		}
		if state.Cluster != u.state.Cluster {
			u.setState(state)
		}
	}
}

func (u *Uplink) setState(state State) {
	if state.Session != u.state.Session {
		for _, s := range u.streams {
			s.lose()
		}
		clear(u.streams)
		u.lastStream, u.openingBytes = protocol.NoticeStream, 0
		u.subscribing, u.resumer = 0, nil
		if state.Resume {
			u.beginResumer(state.Session)
		}
	}
	if state.Heard.IsZero() {
		state.Heard = u.state.Heard
	}
	u.state, u.starting = state, false
	close(u.changed)
	u.changed = make(chan struct{})
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// State returns the link's state, and a channel that is closed when it changes.
func (u *Uplink) State() (State, <-chan struct{}) {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.state, u.changed
}

// Online says whether the cloud can be expected to answer now.
func (u *Uplink) Online() bool {
	state, _ := u.State()
	return state.Online()
}

// OnlineOrStarting is Online, or that the node has only just started and is still connecting.
func (u *Uplink) OnlineOrStarting() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.starting || u.state.Online()
}

// AwaitOnline blocks until the link is up.
func (u *Uplink) AwaitOnline(ctx context.Context) error {
	for {
		state, changed := u.State()
		if state.Online() {
			return ctx.Err()
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Guard is for whoever keeps a caller waiting for the cloud. Its context ends,
// with ErrOffline as the cause, when the link has been down for longer than
// tolerance. It probes the link, so that a silent one is found within seconds.
func (u *Uplink) Guard(ctx context.Context, tolerance time.Duration) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		first, _ := u.State()
		probe := time.NewTimer(first.patience())
		defer probe.Stop()
		var downSince time.Time
		for {
			state, changed := u.State()
			if u.OnlineOrStarting() {
				downSince = time.Time{}
			} else if downSince.IsZero() {
				downSince = time.Now()
			}
			if !downSince.IsZero() && (state.Stalled || time.Since(downSince) >= tolerance) {
				cancel(ErrOffline)
			}
			select {
			case <-ctx.Done():
				return
			case <-changed:
			case <-probe.C:
				u.send(Outbound{Session: state.Session})
				probe.Reset(probeEvery)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}

// Call opens a stream for one answer, under a Guard.
func Call[Answer protocol.Frame](ctx context.Context, u *Uplink, question protocol.Frame) (answer Answer, err error) {
	ctx, done := u.Guard(ctx, 0)
	defer done()
	s, err := u.Open(ctx, question)
	if err != nil {
		return answer, err
	}
	answer, err = Expect[Answer](ctx, s)
	s.close(err == nil)
	return answer, err
}
