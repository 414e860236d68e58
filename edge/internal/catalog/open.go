package catalog

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// liveWait is how long a read waits for a live view that is not as far as it must be.
const liveWait = time.Second

// ErrBehind means that the node cannot answer without contradicting a write that it has acknowledged, or an earlier answer.
var ErrBehind = errors.New("the node's copy is older than what it has written or answered")

// errAgain means that the chosen view turned out not to serve, and another must be chosen.
var errAgain = errors.New("the view changed while it was being opened")

// NotHeld says why no view answers a read that the apiserver could.
type NotHeld struct {
	Cause error
	// Resource is nil if the cloud has not described it.
	Resource *protocol.Resource
}

func (e *NotHeld) Error() string { return e.Cause.Error() }
func (e *NotHeld) Unwrap() error { return e.Cause }

// Query is a read that has been authorized.
type Query struct {
	Scope *selector.Selector
	// Caller is who a new view counts against.
	Caller string
	// Get and Watch are both false for a list. Metadata says that no body is needed.
	Get, Watch, Metadata bool
	// From is the version that a watch resumes from, or that a list must be of. Continues says that the list is a later page.
	From      uint64
	Continues bool
	// AtLeast is a version that the cluster has, and that the answer must reflect.
	AtLeast uint64
	// Latest says that a get or list names no version. A view that is made for it starts from the apiserver's present state.
	Latest bool
	// Frugal says that the answer may be much smaller than the view, and Page is its number of objects if that is why.
	Frugal bool
	Page   uint64
	// Moved says that a view has served the watch until now.
	Moved bool
}

// opening is one call of Open.
type opening struct {
	*Catalog
	q   *Query
	ctx context.Context
	// waited says that a live view has had its time to catch up.
	waited bool
}

// Open returns a reader on the view that should answer a read. It makes and wakes one if need be.
func (c *Catalog) Open(ctx context.Context, q Query) (reader *Reader, err error) {
	const tries = 6
	// The first release's cloud sends neither metadata nor offers.
	if link, _ := c.options.Uplink.State(); link.ToFirstRelease() {
		q.Metadata, q.Frugal = false, q.Frugal && q.Page == 0
	}
	o := &opening{Catalog: c, q: &q, ctx: ctx}
	for range tries {
		reader, err = o.try()
		if err == nil {
			c.pinFor(&q, reader.view)
		}
		if !errors.Is(err, errAgain) {
			return reader, err
		}
	}
	return nil, &NotHeld{Cause: err}
}

func (o *opening) try() (*Reader, error) {
	q, all := o.q, o.candidatesFor(o.q)
	link := o.options.Uplink
	if past := all.forPast(q); past != nil {
		return o.read(past)
	}
	if q.Continues {
		o.countPage()
		return nil, &NotHeld{Cause: errors.New("the node does not have the state of the first page")}
	}
	if bridge := all.forBridge(q); bridge != nil {
		if reader := o.overBridge(bridge.view); reader != nil {
			return reader, nil
		}
	}
	state, live := all.forState(), all.anyLive()
	switch {
	case q.Watch && all.ownResumes():
		// No live view has the watch's version, or it would have been chosen above.
	case state != nil && state.live:
		return o.read(state)
	case live != nil && q.Watch && q.From != 0:
		return o.read(live)
	case live != nil && !o.waited && link.Online():
		o.waited = true
		o.awaitLive(live.view, all.furthest())
		return nil, errAgain
	}
	if q.Get {
		if reader := o.borrow(all); reader != nil {
			return reader, nil
		}
	}
	offline := !link.OnlineOrStarting()
	switch {
	case offline && state != nil && !state.own && !q.Watch:
		return o.read(state)
	case offline && len(all) == 0 && o.index.find(q.Scope, q.Metadata) == nil:
		return nil, uplink.ErrOffline
	}
	return o.throughOwnView(o.needOf(all))
}

// needOf counts a watch from a version that no view has reached as frugal: all that it would cost
// directly is its events. That does not hold if its scope has been held, or was to be.
func (o *opening) needOf(all candidates) need {
	q := o.q
	if q.Frugal || q.Watch && all.furthest().version < q.From && !q.Moved && !o.declined.lackedRoom(q) {
		return frugal
	}
	return full
}

func (o *opening) awaitLive(v *view, furthest rank) {
	m := v.peek().mirror
	if m == nil {
		return
	}
	m.Require(max(o.q.AtLeast, v.record().Needs()))
	m.Want(furthest.version)
	ctx, cancel := context.WithTimeout(o.ctx, liveWait)
	defer cancel()
	m.Await(ctx, func(s *mirror.Status) bool {
		return s.Phase != mirror.Live || v.rank().compare(furthest) >= 0 && !v.behind(o.q)
	})
}

// read returns a reader on a candidate, which keeps it awake only if it is the read's own.
func (o *opening) read(c *candidate) (*Reader, error) {
	n := guest
	switch {
	case c.own && c.live && o.q.Frugal:
		n = frugal
	case c.own && c.live:
		n = full
	}
	return o.readAs(c.view, n)
}

func (o *opening) readAs(v *view, n need) (*Reader, error) {
	leave, joined := v.join(n, o.q)
	if !joined {
		return nil, errAgain
	}
	reader, err := newReader(v, o.q, leave)
	switch {
	case err == nil:
		return reader, nil
	case errors.Is(err, store.ErrLost) && v.replica.Disk.Dropped():
		return nil, errAgain
	case errors.Is(err, store.ErrLost):
		v.suspect()
		return nil, &NotHeld{Cause: err}
	case mirror.OverBudget(err):
		return nil, &NotHeld{Cause: err, Resource: v.record().Resource}
	}
	return nil, err
}

// overBridge wakes a wider view for a watch until that has caught up, if it is cheap. It returns nil otherwise.
func (o *opening) overBridge(v *view) *Reader {
	if o.declined.find(&Query{Scope: v.scope, Metadata: v.metadata}, frugal) != nil || o.wake(v, o.q.Caller, frugal) != nil {
		return nil
	}
	reader, _ := o.readAs(v, guest) // the apiserver may have the events too
	return reader
}

// countPage opens the view of a collection whose pages have been forwarded, once they add up to all of it.
func (o *opening) countPage() {
	if !o.declined.countPage(o.q) {
		return
	}
	if v, err := o.obtain(o.q.Scope, o.q.Metadata, o.q.Caller); err == nil {
		_ = o.wake(v, o.q.Caller, full) // it is only for later reads
	}
}
