package mirror

import (
	"context"
	"errors"
	"math"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A view that cannot catch up tries again after these pauses, or sooner for a reader.
const (
	firstPause = 50 * time.Millisecond
	longPause  = 3 * time.Second
	// lastingPause is for failures that somebody has to mend, such as a full disk or a missing right.
	lastingPause = 10 * time.Second
)

// runner is a mirror's goroutine. It carries out what Step decides.
type runner struct {
	*Mirror
	upstream Upstream
	keeper   Keeper

	state   State
	staging *staging
	// sub is nil in the phases without a stream.
	sub *subscription
	// resource is the newest description, committed or not.
	resource *protocol.Resource
	// spent is what earlier streams have cost.
	spent   int64
	objects uint64
	// damaged says that the disk lacks something, so that the next commit must write the whole view.
	damaged bool

	backoff  wait.Backoff
	pausedAt time.Time
	resume   <-chan time.Time
	// linkChanged ends a pause early. The views then come back together, which costs the link least.
	linkChanged <-chan struct{}
}

// Run keeps the view current until ctx ends or the mirror stops.
func (m *Mirror) Run(ctx context.Context, upstream Upstream, keeper Keeper) {
	r := &runner{Mirror: m, upstream: upstream, keeper: keeper, state: m.Status().State, staging: newStaging(m.replica, keeper)}
	if m.replica.owner.Acquire(ctx, 1) != nil {
		r.step(ctx, Input{Kind: Stop})
		r.publish(r.status())
		return
	}
	r.step(ctx, r.start())
	for r.state.Phase != Stopped {
		r.announce()
		r.next(ctx)
	}
	r.staging.lost = nil
	r.staging.clear()
	m.replica.Disk.Abandon()
	m.replica.Disk.Mark(func(marks *store.Marks) { marks.Heard = 0 })
	// The keeper decides what becomes of the view, and so of its watchers.
	keeper.Changed(r.status())
	m.replica.disown()
	r.publish(r.status())
}

// start reads the view. One that cannot be read starts again from nothing.
func (r *runner) start() Input {
	if r.replica.Disk.Record().Version != 0 {
		_, err := r.replica.Load(r.keeper)
		if OverBudget(err) {
			return Input{Kind: GaveUp, Err: err}
		}
		if err != nil {
			klog.ErrorS(err, "A view cannot be read, and will be fetched again", "scope", r.replica.Scope.String())
			r.keeper.Repaired()
		}
	}
	if seed := r.keeper.Whole(); seed != nil {
		if err := r.replica.adopt(seed, r.keeper); err != nil {
			klog.V(2).InfoS("A view cannot be taken from a wider one", "scope", r.replica.Scope.String(), "cause", err.Error())
		}
	}
	if r.replica.Loaded() == nil {
		return Input{Kind: Started}
	}
	r.resource = r.replica.Loaded().Resource
	return Input{Kind: Started, Version: r.replica.relabel()}
}

// next waits for one thing to happen, and deals with it.
func (r *runner) next(ctx context.Context) {
	var frames, linkChanged <-chan struct{}
	switch {
	case r.sub != nil:
		frames = r.sub.ready()
	case r.state.Phase == Waiting:
		var available bool
		if available, linkChanged = r.upstream.Available(); available {
			r.attend(ctx)
			r.step(ctx, Input{Kind: LinkUp})
			return
		}
	}
	select {
	case <-ctx.Done():
		r.step(ctx, Input{Kind: Stop})
	case <-r.asked:
		r.attend(ctx)
	case <-frames:
		r.receive(ctx)
	case <-r.sub.turnToCome():
		r.answerComparison()
	case <-linkChanged:
	case <-r.linkChanged:
		r.linkChanged = nil
		r.step(ctx, Input{Kind: PauseOver})
	case <-r.resume:
		r.step(ctx, Input{Kind: PauseOver})
	}
}

func (r *runner) attend(ctx context.Context) {
	asked := r.takeRequests()
	if asked.stop {
		r.step(ctx, Input{Kind: Stop})
		return
	}
	if asked.follow {
		r.step(ctx, Input{Kind: KeepFollowing})
	}
	if asked.relabel && r.replica.Loaded() != nil {
		r.step(ctx, Input{Kind: Committed, Version: r.replica.relabel()})
	}
	if asked.want != 0 {
		r.step(ctx, Input{Kind: Want, Version: asked.want})
	}
	if asked.require != 0 {
		r.step(ctx, Input{Kind: Require, Version: asked.require})
	}
	if asked.require != 0 && r.sub.turnToCome() != nil {
		r.answerComparison()
	}
	if asked.retry && r.state.Phase == Pausing && !errors.Is(r.state.Problem, store.ErrWrite) {
		r.resume = time.After(time.Until(r.pausedAt.Add(2 * firstPause)))
	}
	if asked.verify && r.state.Phase != Stopped {
		r.verify(ctx)
	}
}

// step moves the state, and does what the move calls for.
func (r *runner) step(ctx context.Context, in Input) {
	before := r.state
	var action Action
	r.state, action = Step(before, in)
	var err error
	switch action {
	case Nothing:
	case Subscribe:
		err = r.subscribe(ctx)
	case Poll:
		r.sub.stream.Send(&protocol.Poll{})
	case Save:
		err = r.save(ctx)
	}
	if r.state.Heard > r.state.Saved && r.state.Phase == Live && (r.state.Heard != before.Heard || before.Phase != Live) {
		heard := r.state.Heard
		r.replica.Disk.Mark(func(marks *store.Marks) { marks.Heard = heard })
	}
	if !r.state.Phase.streams() && r.sub != nil {
		r.unsubscribe()
	}
	if r.state.Phase == Pausing && before.Phase != Pausing {
		r.pause()
	}
	if err != nil {
		r.fail(ctx, err)
	}
}

// fail ends the stream for a reason.
func (r *runner) fail(ctx context.Context, err error) {
	how, diverged := errors.AsType[divergence](err)
	switch {
	case ctx.Err() != nil || r.replica.Disk.Dropped():
		r.step(ctx, Input{Kind: Stop})
	case diverged:
		klog.ErrorS(nil, "A view differs from the cloud's, and will be repaired", "scope", r.replica.Scope.String(), "how", string(how))
		r.keeper.Repaired()
		r.step(ctx, Input{Kind: Interrupted})
	case errors.Is(err, store.ErrLost):
		r.findDamage()
		r.step(ctx, Input{Kind: Interrupted})
	case OverBudget(err) || errors.Is(err, ErrCostly):
		r.step(ctx, Input{Kind: GaveUp, Err: err})
	default:
		r.step(ctx, r.upstream.Explain(err))
	}
}

func (r *runner) pause() {
	longest := longPause
	if r.state.Problem != nil && !protocol.Unavailable.Is(r.state.Problem) {
		longest = lastingPause
	}
	if time.Since(r.pausedAt) > 2*lastingPause || r.backoff.Duration == 0 {
		r.backoff = wait.Backoff{Duration: firstPause, Factor: 2, Jitter: 0.5, Steps: math.MaxInt, Cap: lastingPause}
	}
	pause := min(r.backoff.Step(), longest)
	// The link has pauses of its own.
	var available bool
	if available, r.linkChanged = r.upstream.Available(); !available {
		pause, r.backoff = 0, wait.Backoff{}
	}
	r.pausedAt, r.resume = time.Now(), time.After(pause)
}

func (r *runner) bytes() int64 {
	if r.sub == nil {
		return r.spent
	}
	return r.spent + r.sub.stream.Bytes()
}

func (r *runner) status() *Status {
	s := &Status{
		State: r.state, Bytes: r.bytes(), Objects: r.objects, Resource: r.resource,
		Staging: r.state.Phase == Receiving || len(r.staging.objects) > 0, Replaced: make(chan struct{}),
	}
	if r.sub != nil && r.sub.vouches {
		s.stream = r.sub.stream
	}
	return s
}

func (r *runner) announce() {
	before, s := r.Status(), r.status()
	switch {
	case s.Failures != before.Failures && s.Unsynced() != nil:
		// The watchers that the keeper sends elsewhere must find out why.
		r.publish(s)
		r.keeper.Changed(s)
	case s.Phase != before.Phase || s.Failures != before.Failures:
		r.keeper.Changed(s)
		r.publish(s)
	default:
		r.publish(s)
	}
}

func (r *runner) publish(s *Status) { close(r.Mirror.status.Swap(s).Replaced) }
