package view

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A view that cannot catch up tries again after these pauses, or sooner for a reader.
const (
	firstRetry = 100 * time.Millisecond
	maxRetry   = 5 * time.Second
	// maxLastingRetry is for failures that somebody has to mend, such as a full disk or a missing right.
	maxLastingRetry = 15 * time.Second
	// oversizeRetry is for a view that was sent in vain.
	oversizeRetry = 10 * time.Minute
)

var errNoGrant = protocol.GrantRefused.Because("no caller on this node may read the whole view")

// follower keeps one awake view current. It alone writes the view.
type follower struct {
	// Fixed.
	view  *view
	stop  context.CancelFunc
	poked chan struct{}

	// Guarded by the manager's mutex.
	onlyCheck bool
	loaded    bool
	// staging says that a catch-up has begun to arrive.
	staging bool
	// verify asks for the view to be compared with the disk and the cloud.
	verify   bool
	failures int

	// Owned by run.
	content *content // nil until the view has a state
	// staged is what an unfinished catch-up has brought. It outlasts connections, so a large one survives a bad link.
	staged      overlay
	stagedBytes int64
	// resource is the newest description, committed or not.
	resource *protocol.Resource
}

func (f *follower) run(ctx context.Context) {
	v, m := f.view, f.view.manager
	v.writing.Lock()
	defer v.writing.Unlock()
	id := f.load()
	for pause := firstRetry; m.uplink.AwaitOnline(ctx) == nil; {
		began := time.Now()
		err := f.subscribe(ctx)
		if ctx.Err() != nil {
			break
		}
		longest := f.fail(err)
		if errors.Is(err, uplink.ErrOffline) || time.Since(began) > longest {
			pause = firstRetry
		}
		wait := pause - rand.N(pause/2) //nolint:gosec // jitter
		pause = min(2*pause, longest)
		switch {
		case errors.Is(err, uplink.ErrOffline):
		case errors.Is(err, errOversize):
			sleep(ctx, oversizeRetry, nil)
		case local(err):
			sleep(ctx, wait, nil)
		default:
			sleep(ctx, min(wait, firstRetry), nil)
			sleep(ctx, wait-firstRetry, f.poked)
		}
	}
	f.unstage()
	m.store.Abandon(id)
	m.mu.Lock()
	stored := v.removed && v.ready()
	m.mu.Unlock()
	if stored {
		m.store.Drop(id)
	}
}

// local says whether the node itself has no room. Readers are told at once and
// hurry nothing, or they would have the view sent again and again.
func local(err error) bool { return errors.Is(err, store.ErrWrite) || errors.Is(err, ErrOverBudget) }

func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	select {
	case <-time.After(d):
	case <-wake:
	case <-ctx.Done():
	}
}

// load reads the view from disk, and returns its ID. One that cannot be read starts again from nothing.
func (f *follower) load() int64 {
	v, m := f.view, f.view.manager
	m.mu.Lock()
	stored := v.stored
	m.mu.Unlock()
	if stored.Version != 0 {
		objects, err := m.store.Load(stored)
		if err == nil {
			f.content, f.resource = newContent(objects, stored.Since, stored.Version), stored.Resource
		} else {
			klog.ErrorS(err, "A view cannot be read, and will be fetched again", "scope", v.selector.String())
			m.metrics.repairs.Inc()
			m.store.Drop(stored.ID)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if f.content == nil && v.ready() {
		v.heard = 0
		v.adopt(store.View{ID: stored.ID, Description: store.Description{Scope: stored.Scope}})
	}
	if f.loaded = true; v.follower == f {
		v.content = f.content
	}
	v.notify()
	return stored.ID
}

// subscribe follows the view for as long as one stream lasts.
func (f *follower) subscribe(ctx context.Context) error {
	v, m := f.view, f.view.manager
	m.mu.Lock()
	request := &protocol.Subscribe{
		Scope: v.selector.Scope(), Version: v.stored.Version, Digest: v.stored.Digest, Floor: m.floor(v),
		Resource: f.resource.Sum(), Compare: v.stored.Objects > 0 || len(f.staged) > 0, Once: f.onlyCheck,
	}
	held := v.held
	m.mu.Unlock()
	if request.Grant = m.grants.For(v.selector); request.Grant == nil && held {
		if err := m.options.AsNode(ctx, v.selector); err != nil {
			return err
		}
		request.Grant = m.grants.For(v.selector)
	}
	if request.Grant == nil {
		return errNoGrant
	}
	stream, err := m.uplink.Open(ctx, request)
	if err != nil {
		return err
	}
	defer stream.Close()
	err = (&receiver{follower: f, stream: stream, once: request.Once, floor: request.Floor, pending: overlay{}}).run(ctx)
	if protocol.Unavailable.Is(err) {
		m.grants.Unanswered(request.Grant)
	}
	if !protocol.EndsGrant(err) {
		return err
	}
	m.grants.Refused(request.Grant, v.selector, err)
	if m.grants.For(v.selector) != nil {
		return protocol.Interrupted.Because("another caller's grant takes over")
	}
	return errNoGrant
}

// floor is a version that the resource is known to have reached. A replica that is not that far must wait.
func (m *Manager) floor(v *view) uint64 {
	floor := max(v.heard, v.stored.Needs)
	if !v.ready() {
		for _, other := range m.near(v.selector) {
			floor = max(floor, other.stored.Since)
		}
	}
	return floor
}

// fail tells the view's readers why its stream ended, and returns the longest pause before the next.
func (f *follower) fail(err error) time.Duration {
	v, m := f.view, f.view.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	if v.follower != f {
		return maxRetry
	}
	defer v.notify()
	v.endLive()
	if errors.Is(err, uplink.ErrOffline) || protocol.Interrupted.Is(err) {
		return maxRetry
	}
	if v.problem == nil || v.problem.Error() != err.Error() {
		verbosity := klog.Level(1)
		if v.held { // it may have no reader to tell
			verbosity = 0
		}
		klog.V(verbosity).InfoS("A view cannot catch up", "scope", v.selector.String(), "cause", err.Error())
	}
	v.problem = err
	f.failures++
	refusal, _ := errors.AsType[*protocol.Refusal](err)
	switch {
	case protocol.NotFound.Is(err) || protocol.Unsupported.Is(err):
		f.discard(refusal)
	case protocol.GrantRefused.Is(err):
		f.endWatches(ErrExpired)
	case protocol.CloudForbidden.Is(err):
		f.endWatches(err)
	}
	if v.follower == f && !v.held && (f.onlyCheck || refusal != nil && !v.ready() && !f.staging) {
		v.sleep()
	}
	if refusal == nil || refusal.Reason != protocol.Unavailable {
		return maxLastingRetry
	}
	return maxRetry
}

// endWatches ends the open watches, and leaves the objects for when the link is down.
func (f *follower) endWatches(why error) {
	if old := f.content; old != nil {
		old.finish(why)
		f.content = newContent(old.lend(), f.view.stored.Since, old.version)
		f.content.lent = true
		f.view.content = f.content
	}
}

// discard drops the view of a resource that is gone, or that can no longer be relayed.
func (f *follower) discard(refusal *protocol.Refusal) {
	v, m := f.view, f.view.manager
	if c := f.content; c != nil && refusal.Deleted && f.resource.Custom {
		// The objects went with their CRD, though the node did not see them go.
		changes, emptied := make([]Change, len(c.objects)), overlay{}
		for i, r := range c.objects {
			changes[i], emptied[r.Key] = Change{Old: r}, nil
		}
		c.publish([]*entry{batchOf(changes, c.version, c.version+1)}, emptied, c.version)
		c.finish(ErrClosed)
	} else if c != nil && len(c.objects) == 0 && refusal.Reason == protocol.NotFound {
		c.finish(ErrClosed)
	}
	if v.held && !v.ready() {
		return
	}
	m.remove(v)
	m.replaceHeld(v)
}
