package view

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// catchUpWait is how long a read waits for a dormant view to catch up.
	catchUpWait = 2 * time.Second
	// dropTolerance is the longest drop of the link that a read sits out while its view's first state is arriving.
	dropTolerance = 3 * time.Second
)

// ErrBehind means that the node cannot answer without contradicting a write that it has acknowledged, or an earlier answer.
var ErrBehind = errors.New("the node's copy is older than what it has written or answered")

// errAgain means that the chosen view turned out not to serve, and another must be chosen.
var errAgain = errors.New("the view changed while it was being opened")

// Query is a read that has been authorized.
type Query struct {
	Scope *selector.Selector
	// Caller is who a new view counts against.
	Caller string
	// From is the version that a watch resumes from, or that a list must be of, if any.
	From uint64
}

// Open returns a reader on the freshest view that contains the scope, or on a new one.
func (m *Manager) Open(ctx context.Context, q Query) (*Reader, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := errAgain
	for tries := 0; errors.Is(err, errAgain) && tries < 4; tries++ {
		var v *view
		if v, err = m.choose(q); err != nil {
			return nil, err
		}
		v.readers++
		var reader *Reader
		if err = m.awaitServable(ctx, v); err == nil {
			if reader, err = v.reader(q.Scope); err == nil {
				return reader, nil
			}
		}
		v.leave()
	}
	return nil, err
}

func (v *view) reader(scope *selector.Selector) (*Reader, error) {
	matcher, err := scope.Bind(v.stored.Resource)
	if err != nil {
		return nil, protocol.Unsupported.Because(err.Error())
	}
	return &Reader{Resource: v.stored.Resource, view: v, content: v.content, selector: scope, matcher: matcher}, nil
}

func (m *Manager) choose(q Query) (*view, error) {
	v := m.freshest(q)
	if v == nil && m.find(q.Scope) == nil && !m.uplink.Promising() {
		return nil, uplink.ErrOffline
	}
	if v == nil {
		v = m.find(q.Scope)
	}
	if v == nil || v.follower == nil {
		if err := m.makeRoom(q.Caller); err != nil {
			return nil, err
		}
		if v == nil {
			v = m.obtain(q.Scope)
		}
		v.opener = q.Caller
	}
	// The caller has been authorized since the view lost its last grant.
	if protocol.GrantRefused.Is(v.problem) && m.grants.For(v.selector) != nil {
		v.problem, v.patientUntil = nil, time.Now().Add(catchUpWait)
		v.poke()
	} else if v.problem != nil {
		v.poke()
	}
	// A fresher view that was passed over may have answered this read before.
	for _, other := range m.near(q.Scope) {
		if q.From == 0 && !v.live && other.stored.Version > v.stored.Version && other.selector.Contains(q.Scope) {
			v.stored.Needs = max(v.stored.Needs, other.stored.Since)
		}
	}
	v.wake(false)
	return v, nil
}

// freshest picks among the views that contain a scope. As positions only rise,
// and a view is never evicted before an older one, a repeated read never goes back.
func (m *Manager) freshest(q Query) (best *view) {
	resumes := func(v *view) bool {
		if q.From == 0 || v.content == nil {
			return q.From != 0 && v.stored.Since <= q.From && q.From <= v.stored.Version
		}
		_, err := v.content.locate(q.From)
		return err == nil && (v.live || q.From <= v.stored.Version)
	}
	online := m.uplink.Promising()
	for _, v := range m.near(q.Scope) {
		if !v.ready() || !v.selector.Contains(q.Scope) {
			continue
		}
		// A view that nobody may hold any more cannot catch up.
		if online && !v.live && m.grants.For(v.selector) == nil {
			continue
		}
		switch {
		case best == nil:
			best = v
		case resumes(v) != resumes(best):
			if resumes(v) {
				best = v
			}
		case v.stored.Version != best.stored.Version:
			if v.stored.Version > best.stored.Version {
				best = v
			}
		case v.live && !best.live:
			best = v
		}
	}
	return best
}

// makeRoom keeps the awake views within their limits, by putting an unread one to sleep.
func (m *Manager) makeRoom(caller string) error {
	var own int
	var oldest, oldestOwn *view
	for v := range m.awake {
		if v.opener == caller {
			own++
		}
		if v.readers > 0 || v.held {
			continue
		}
		if oldest == nil || v.stored.UsedAt.Before(oldest.stored.UsedAt) {
			oldest = v
		}
		if v.opener == caller && (oldestOwn == nil || v.stored.UsedAt.Before(oldestOwn.stored.UsedAt)) {
			oldestOwn = v
		}
	}
	var spare *view
	var limit string
	switch {
	case own >= m.options.MaxViewsPerCaller:
		spare, limit = oldestOwn, fmt.Sprintf("this caller has %d views in use (--max-views-per-caller)", own)
	case len(m.awake) >= m.options.MaxViews:
		spare, limit = oldest, fmt.Sprintf("this node has %d views in use (--max-views)", len(m.awake))
	default:
		return nil
	}
	if spare == nil {
		return protocol.TooMany.Because(limit)
	}
	spare.sleep()
	return nil
}

// awaitServable waits until a view can be read, and for as long as is promised for it to be current.
func (m *Manager) awaitServable(ctx context.Context, v *view) error {
	if v.live && !v.behind() {
		return nil
	}
	f := v.follower
	gone := func() bool { return v.follower != f || f == nil }
	if err := v.await(ctx, func() bool { return gone() || f.loaded }); err != nil {
		return err
	}
	usable := func() bool { return v.content != nil && !v.behind() }
	if !gone() && !usable() && !local(v.problem) {
		var tolerance time.Duration
		if !v.ready() && (m.uplink.Online() || f.staging) {
			tolerance = dropTolerance
		}
		// Only a failure from now on counts: the last one may have been mended.
		failures := f.failures
		guarded, done := m.uplink.Guard(ctx, tolerance)
		err := v.await(guarded, func() bool { return gone() || usable() || f.failures != failures })
		done()
		if err != nil && v.ready() {
			return fmt.Errorf("%w, and %w", ErrBehind, err)
		}
		if err != nil {
			return err
		}
		v.patientUntil = time.Now().Add(catchUpWait)
	}
	if !gone() && usable() && m.uplink.Promising() {
		patient, done := context.WithDeadline(ctx, v.patientUntil)
		_ = v.await(patient, func() bool { return gone() || v.live || v.problem != nil || !m.uplink.Promising() }) // then it is served as it is
		done()
	}
	switch {
	case protocol.GrantRefused.Is(v.problem) && m.uplink.Online() && v.ready():
		return errAgain
	case v.problem != nil && (gone() || !usable() || protocol.CloudForbidden.Is(v.problem) && m.uplink.Online()):
		return v.problem
	case gone() || !usable():
		return errAgain
	}
	return nil
}
