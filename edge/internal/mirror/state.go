// Package mirror keeps one view current. A Replica is the view's content, on disk and in
// memory. A Mirror is the goroutine that feeds it from a stream while the view is awake.
//
// A change is committed before it is published, so nothing that a reader has seen is lost to a crash.
package mirror

import (
	"errors"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Phase is where a mirror is. docs/architecture.md has the diagram.
type Phase int

const (
	// Starting reads the view from disk, or takes it from a wider one.
	Starting Phase = iota
	// Waiting has no link.
	Waiting
	// Subscribed has asked for what the view lacks, and may be getting missed events.
	Subscribed
	// Receiving stages a snapshot.
	Receiving
	// Live gets each event as it happens.
	Live
	// Pausing waits to try again after a failure.
	Pausing
	// Stopped is final.
	Stopped
)

// State is all that a mirror decides by.
type State struct {
	Phase Phase
	// Once says that the stream was opened only to catch up. Follow says that the view is wanted beyond that.
	Once, Follow bool

	// Saved is the position on disk. Heard is how far the view is known to be unchanged since.
	Saved, Heard uint64
	// Wanted is a version that a reader needs as the position. Required is one that the
	// cluster is known to have, so that a cloud which lacks it must go and get it.
	Wanted, Required uint64
	// Polling says that a report has been asked for, and Expected what was required then. Reports counts those that have come.
	Polling  bool
	Expected uint64
	Reports  int

	// Problem is why the last attempt to catch up failed, if the link was not the reason. Failures counts those.
	Problem  error
	Failures int
}

// Input is something that happens to a mirror.
type Input struct {
	Kind    InputKind
	Version uint64
	Err     error
}

// InputKind names an Input.
type InputKind int

// What the mirror's own work brings.
const (
	// Started has the position.
	Started InputKind = iota
	LinkUp
	SnapshotBegan
	// Committed has the new position, and Restored one in a new history.
	Committed
	Restored
	Progressed
	Reported
	// Interrupted is the end of a stream that is nobody's fault. Failed and GaveUp have an Err.
	Interrupted
	Failed
	GaveUp
	PauseOver
	// Unsynced has the cloud's word as its Err, and leaves the stream open.
	Unsynced

	// What others ask for.
	Want
	Require
	Check
	KeepFollowing
	Stop
)

// Action is what a mirror must do after a step.
type Action int

// The actions. Every phase but Subscribed, Receiving and Live also means that the stream is closed.
const (
	Nothing Action = iota
	Subscribe
	Poll
	// Save commits Heard as the position.
	Save
)

// Step is the only way from one state to another.
func Step(s State, in Input) (State, Action) {
	if s.Phase == Stopped {
		return s, Nothing
	}
	switch in.Kind {
	case Started:
		s.Phase, s.Saved, s.Heard = Waiting, in.Version, in.Version
	case LinkUp:
		s.Phase, s.Once, s.Polling = Subscribed, !s.Follow, false
		return s, Subscribe
	case SnapshotBegan:
		return s.receiving(), Nothing
	case Committed:
		s.Saved, s.Heard = max(s.Saved, in.Version), max(s.Heard, in.Version)
	case Restored:
		s.Saved, s.Heard, s.Wanted, s.Required = in.Version, in.Version, 0, 0
	case Progressed:
		s.Heard = max(s.Heard, in.Version)
		return s, s.saveIfWanted()
	case Reported:
		return s.reported(in.Version)
	case Interrupted:
		return s.resync(Pausing), Nothing
	case Failed, GaveUp:
		return s.failed(in), Nothing
	case Unsynced:
		return s.failed(in).pollUnsynced()
	case PauseOver:
		if s.Phase == Pausing {
			s.Phase = Waiting
		}
	case Want:
		s.Wanted = max(s.Wanted, in.Version)
		return s.pursue(in.Version)
	case Require:
		s.Required = max(s.Required, in.Version)
		if s.Unsynced() != nil {
			return s.pollUnsynced()
		}
		return s.pursue(in.Version)
	case Check:
		return s.poll()
	case KeepFollowing:
		s.Follow = true
	case Stop:
		s.Phase = Stopped
	}
	return s, Nothing
}

func (s State) saveIfWanted() Action {
	if s.Saved < s.Wanted && s.Saved < s.Heard {
		return Save
	}
	return Nothing
}

func (s State) pursue(version uint64) (State, Action) {
	if s.Heard >= version {
		return s, s.saveIfWanted()
	}
	return s.poll()
}

func (s State) poll() (State, Action) {
	if s.Phase != Live || s.Polling {
		return s, Nothing
	}
	s.Polling, s.Expected = true, s.Required
	return s, Poll
}

// pollUnsynced asks for a list of the view's own. Without one, a view that is known to be behind could not answer in an outage.
func (s State) pollUnsynced() (State, Action) {
	if s.Phase != Subscribed || s.Polling || s.Heard >= s.Required {
		return s, Nothing
	}
	s.Polling, s.Expected = true, s.Required
	return s, Poll
}

// receiving keeps an unsynced view so through a snapshot that it has polled for, since no events may follow that.
func (s State) receiving() State {
	if !s.Polling {
		return s.resync(Receiving)
	}
	s.Phase = Receiving
	return s
}

func (s State) reported(version uint64) (State, Action) {
	s.Heard = max(s.Heard, version)
	action := s.saveIfWanted()
	lacking := s.Polling && s.Heard < s.Expected
	s.Reports++
	s.Polling, s.Wanted, s.Problem = false, 0, nil
	switch {
	case !s.Follow:
		s.Phase = Stopped
	case lacking || s.Once:
		// Only a new subscription makes the cloud reach a version, and only one without Once is sure to go on.
		s.Phase = Pausing
	default:
		s.Phase = Live
	}
	if action == Nothing && s.Heard < s.Required {
		return s.poll()
	}
	return s, action
}

func (s State) failed(in Input) State {
	s.Problem = in.Err
	s.Failures++
	switch {
	case in.Kind == GaveUp || !s.Follow:
		s.Phase = Stopped
	case in.Kind == Unsynced:
		s.Phase, s.Polling = Subscribed, false
	default:
		s.Phase = Pausing
	}
	return s
}

// Unsynced returns the cloud's word that it cannot keep the view current, or nil.
func (s State) Unsynced() *protocol.Unsynced {
	unsynced, _ := errors.AsType[*protocol.Unsynced](s.Problem)
	return unsynced
}

// resync drops that word, which ends with its stream and with the first sign of a catch-up that the view has not polled for.
func (s State) resync(next Phase) State {
	s.Phase = next
	if s.Unsynced() != nil {
		s.Problem = nil
	}
	return s
}

// streams says whether the phase has an open stream.
func (p Phase) streams() bool { return p == Subscribed || p == Receiving || p == Live }
