package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// catchUpWait is how long a read waits for a view that has just woken, and startWait while the node is still connecting.
	catchUpWait, startWait = 2 * time.Second, 500 * time.Millisecond
	// forwardAfter is how long a read that could be forwarded at little cost waits for a view that cannot answer yet.
	forwardAfter = 4 * time.Second
	// dropTolerance is the longest drop of the link that a read sits out while its view's first state is arriving.
	dropTolerance = 3 * time.Second
	// diskGrace is how long a failing disk has the node serve what it has. After that it forwards, and so may go back in an outage.
	diskGrace = 30 * time.Second
)

// throughOwnView wakes the view with exactly the read's scope, waits for it, and reads the best that there is then.
func (o *opening) throughOwnView(n need) (*Reader, error) {
	q, online := o.q, o.options.Uplink.Online()
	if refusal := o.declined.find(q, n); refusal != nil && online {
		return nil, refusal
	}
	v, err := o.obtain(q.Scope, q.Metadata, q.Caller)
	if err == nil && q.Latest {
		v.askedForLatest.Store(true)
	}
	if err == nil {
		err = o.wake(v, q.Caller, n)
	}
	if err != nil {
		if state := o.candidatesFor(q).forState(); state != nil && !online {
			return o.read(state)
		}
		return nil, err
	}
	leave, joined := v.join(n, q)
	u := v.peek()
	if !joined {
		return o.afterStop(u.problem, n)
	}
	if u.mirror == nil {
		leave()
		return o.afterStop(u.problem, n)
	}
	reader, err := o.readAfter(v, o.awaitOwn(v, u, n))
	if err != nil {
		leave()
		return nil, err
	}
	reader.own = u.mirror
	if reader.view == v {
		// It is one reader, not two.
		reader.leave()
		reader.leave = leave
	} else {
		reader.closers = append(reader.closers, leave)
	}
	return reader, nil
}

// afterStop is for a view whose mirror has ended before the read could wait for it.
func (o *opening) afterStop(problem error, n need) (*Reader, error) {
	if problem == nil {
		return nil, errAgain
	}
	// That knows the resource too.
	if refusal := o.declined.find(o.q, n); refusal != nil && o.options.Uplink.Online() {
		return nil, refusal
	}
	return o.readAfter(nil, outcome{Status: &mirror.Status{State: mirror.State{Phase: mirror.Stopped, Problem: problem}}})
}

// outcome is how a wait for a view ended.
type outcome struct {
	*mirror.Status
	// usable says that the view can answer. Otherwise impatience may say why the wait was given up.
	usable     bool
	impatience error
}

func (o *opening) awaitOwn(v *view, u use, n need) outcome {
	m, link := u.mirror, o.options.Uplink
	usable := func(s *mirror.Status) bool { return s.Saved != 0 && !v.behind(o.q) }
	refused := func(s *mirror.Status) bool {
		return link.Online() && (protocol.GrantRefused.Is(s.Problem) || protocol.CloudForbidden.Is(s.Problem))
	}
	m.Require(o.q.AtLeast)
	s := m.Await(o.ctx, func(s *mirror.Status) bool { return s.Phase != mirror.Starting })
	if s.Problem != nil {
		m.Retry()
	}
	patientUntil := u.wokeAt.Add(catchUpWait)
	var impatience error
	if (!usable(s) || refused(s)) && !errors.Is(s.Problem, store.ErrWrite) && s.Phase != mirror.Stopped && s.Unsynced() == nil {
		ctx, done := o.patience(s, n)
		// Only a failure from now on counts: the last one may have been mended.
		failures := s.Failures
		s = m.Await(ctx, func(s *mirror.Status) bool { return usable(s) && !refused(s) || s.Failures != failures })
		impatience, patientUntil = context.Cause(ctx), time.Now().Add(catchUpWait)
		done()
	}
	if !link.Online() {
		patientUntil = u.wokeAt.Add(startWait)
	}
	if usable(s) && link.OnlineOrStarting() {
		ctx, cancel := context.WithDeadline(o.ctx, patientUntil)
		defer cancel()
		s = m.Await(ctx, func(s *mirror.Status) bool {
			return s.Phase == mirror.Live || s.Problem != nil || !link.OnlineOrStarting()
		})
	}
	return outcome{s, usable(s), impatience}
}

var errSlow = errors.New("the view is still on its way to the node")

// patience returns the context of a wait for a view that cannot answer yet.
func (o *opening) patience(s *mirror.Status, n need) (context.Context, func()) {
	var tolerance time.Duration
	if s.Saved == 0 && (o.options.Uplink.Online() || s.Staging) {
		tolerance = dropTolerance
	}
	ctx, done := o.options.Uplink.Guard(o.ctx, tolerance)
	if s.Saved == 0 && n == full {
		return ctx, done
	}
	ctx, cancel := context.WithTimeoutCause(ctx, forwardAfter, errSlow)
	return ctx, func() { cancel(); done() }
}

// readAfter turns the outcome into a reader or an error. own is nil if it has stopped.
func (o *opening) readAfter(own *view, out outcome) (*Reader, error) {
	online, problem := o.options.Uplink.Online(), out.Problem
	notHeld := func(cause error) error { return &NotHeld{Cause: cause, Resource: out.Resource} }
	switch {
	case protocol.NotFound.Is(problem) || protocol.Unsupported.Is(problem):
		return nil, problem
	case online && (protocol.GrantRefused.Is(problem) || protocol.CloudForbidden.Is(problem)):
		return nil, problem
	case online && (mirror.OverBudget(problem) || errors.Is(problem, mirror.ErrCostly)):
		return nil, notHeld(problem)
	case online && errors.Is(problem, store.ErrWrite) && o.options.Store.FailingFor() > diskGrace:
		return nil, notHeld(problem)
	case online && errors.Is(out.impatience, errSlow) && out.Saved == 0:
		return nil, notHeld(errSlow)
	case out.Phase == mirror.Stopped && problem == nil:
		return nil, errAgain
	case out.usable && o.q.Watch && o.q.From != 0:
		return o.readAs(own, guest)
	}
	all := o.candidatesFor(o.q)
	if state := all.forState(); state != nil {
		return o.readAs(state.view, guest)
	}
	switch cause := cmp.Or(problem, out.impatience, errSlow); {
	case len(all) > 0:
		return nil, notHeld(fmt.Errorf("%w, and %w", ErrBehind, cause))
	case problem != nil || online && !out.Staging:
		return nil, notHeld(cause)
	default:
		return nil, cause
	}
}
