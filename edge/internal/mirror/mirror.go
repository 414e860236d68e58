package mirror

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Stream is one subscription.
type Stream interface {
	// Ready signals that TryNext may have something new. TryNext returns nil if no frame has come, and an error at the end.
	Ready() <-chan struct{}
	TryNext() (protocol.Frame, error)
	Send(protocol.Frame)
	// Settled says that the frames taken so far have had their effect, and CurrentAt since when nothing else is on its way.
	Settled()
	CurrentAt() time.Time
	// Bytes is what it has cost.
	Bytes() int64
	Close()
}

// Upstream is where a view's changes come from.
type Upstream interface {
	// Available says whether Subscribe can work. The channel is closed when that may have changed.
	Available() (bool, <-chan struct{})
	Subscribe(context.Context, *protocol.Subscribe) (Stream, error)
	// Explain says what the end of a subscription means for the view.
	Explain(error) Input
}

// Keeper is the rest of the node, as a mirror needs it.
type Keeper interface {
	Room
	// Whole returns the view's scope from a wider and fresher view, or nil. Parts returns what further views have of it.
	Whole() *Seed
	Parts() *Seed
	// TakeTurn puts the view in line for a catch-up by difference.
	TakeTurn() Turn
	// Floor is a version that the resource is known to have reached.
	Floor() uint64
	// Allowance bounds the Bytes of the mirror's streams together, for a view of so many objects (0 if that is unknown).
	Allowance(objects uint64) int64
	// FreeDiskSpace is the room that can be taken without asking.
	FreeDiskSpace() int64
	// Epoch is the present one. Restored hears that the view has found its history replaced.
	Epoch() uint64
	Restored()
	// Repaired hears that the view differed from the cloud's or on disk.
	Repaired()
	// Changed hears of each new phase and each failure, in the mirror's goroutine.
	Changed(*Status)
}

// Status is a mirror at one moment.
type Status struct {
	State
	// Bytes is what its streams have cost, and Objects how many the last offer was of.
	Bytes   int64
	Objects uint64
	// Resource is the newest description, committed or not.
	Resource *protocol.Resource
	// Staging says that a snapshot has begun to arrive, on this stream or an earlier one.
	Staging bool
	// Replaced is closed when there is a newer status.
	Replaced chan struct{}

	// stream vouches for the view's currency, if it is set.
	stream Stream
}

// Mirror is the handle of a view's goroutine. Its methods never block.
type Mirror struct {
	// Fixed.
	replica *Replica
	status  atomic.Pointer[Status]
	asked   chan struct{}

	mu       sync.Mutex
	requests requests
}

// requests is what has been asked for and not yet looked at.
type requests struct {
	want, require                        uint64
	follow, retry, stop, verify, relabel bool
}

// New returns a mirror that must be Run. Unless it is to follow, it stops when the view has caught up.
func New(r *Replica, follow bool) *Mirror {
	m := &Mirror{replica: r, asked: make(chan struct{}, 1)}
	m.status.Store(&Status{State: State{Follow: follow}, Replaced: make(chan struct{})})
	return m
}

// Status returns the present.
func (m *Mirror) Status() *Status { return m.status.Load() }

// Await waits until the status meets a condition, or the mirror has stopped, and returns the last.
func (m *Mirror) Await(ctx context.Context, met func(*Status) bool) *Status {
	for {
		s := m.Status()
		if met(s) || s.Phase == Stopped || ctx.Err() != nil {
			return s
		}
		select {
		case <-s.Replaced:
		case <-ctx.Done():
		}
	}
}

// CurrentAt returns when the view was last known to be current at the apiserver.
func (m *Mirror) CurrentAt() time.Time {
	if s := m.Status(); s.stream != nil {
		return s.stream.CurrentAt()
	}
	return m.replica.Disk.Record().CurrentAt
}

func (m *Mirror) ask(change func(*requests)) {
	m.mu.Lock()
	change(&m.requests)
	m.mu.Unlock()
	select {
	case m.asked <- struct{}{}:
	default:
	}
}

func (m *Mirror) takeRequests() requests {
	m.mu.Lock()
	defer m.mu.Unlock()
	taken := m.requests
	m.requests = requests{}
	return taken
}

// Want asks for the position to reach a version, if the cloud has that.
func (m *Mirror) Want(version uint64) { m.ask(func(r *requests) { r.want = max(r.want, version) }) }

// Require asks to hear of a version that the cluster has.
func (m *Mirror) Require(version uint64) {
	m.ask(func(r *requests) { r.require = max(r.require, version) })
}

// Follow keeps a mirror going that was only to catch up.
func (m *Mirror) Follow() { m.ask(func(r *requests) { r.follow = true }) }

// Retry ends a pause early.
func (m *Mirror) Retry() { m.ask(func(r *requests) { r.retry = true }) }

// Verify has the view compared with the disk and the cloud.
func (m *Mirror) Verify() { m.ask(func(r *requests) { r.verify = true }) }

// Relabel has the mirror take up a position that was saved with the marks, and trim its log.
func (m *Mirror) Relabel() { m.ask(func(r *requests) { r.relabel = true }) }

// Stop ends the mirror.
func (m *Mirror) Stop() { m.ask(func(r *requests) { r.stop = true }) }
