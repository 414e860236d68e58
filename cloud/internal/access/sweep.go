package access

import (
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// RBAC is looked at each tick. A change is acted on a tick later, when the apiserver's authorizer has it too.
	tick = 2 * time.Second
	// pollEvery is for what cannot be watched: rights from other authorizers, and bound objects.
	pollEvery     = 10 * time.Second
	standingEvery = time.Hour
	// pollUpTo is how many bound objects of a resource are asked for one by one. More get an informer.
	pollUpTo = 32
	atOnce   = 8
)

// rbac returns the version of the last change of each part of RBAC, or 0 if it cannot be watched.
func (r *Reviewer) rbac() (state []uint64) {
	inspect := func(resource, namespace string) {
		var version uint64
		r.center.Inspect(rbacv1.SchemeGroupVersion.WithResource(resource), namespace, func(_ map[string]*record.Record, changed uint64) { version = changed })
		state = append(state, version)
	}
	inspect("clusterroles", "")
	inspect("clusterrolebindings", "")
	for _, namespace := range r.center.Namespaces() {
		inspect("roles", namespace)
		inspect("rolebindings", namespace)
	}
	return state
}

// Run checks the grants in use again whenever something may have ended them, until
// ctx ends. Each cause has a job of its own, so that a fleet's long poll holds up no other.
func (r *Reviewer) Run(ctx context.Context) error {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	repeat := func(every time.Duration, job func(context.Context)) {
		jobs.Go(func() {
			for pause(ctx, every) {
				job(ctx)
			}
		})
	}
	repeat(pollEvery, r.sweepBindings)
	repeat(pollEvery, r.poll)
	repeat(tick, r.sweepStanding)
	seen, changed, swept := r.rbac(), false, time.Now()
	for pause(ctx, tick) {
		if blind := slices.Contains(seen, 0); blind && time.Since(swept) >= pollEvery {
			changed, swept = true, time.Now()
		}
		r.sweepRBAC(ctx, changed)
		now := r.rbac()
		seen, changed = now, !slices.Equal(now, seen)
	}
	return nil
}

func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

func (r *Reviewer) sweepRBAC(ctx context.Context, changed bool) {
	if changed {
		r.mu.Lock()
		r.sweeps++
		r.decisions.forgetAll()
		r.mu.Unlock()
	}
	r.recheck(ctx, atOnce, func(held *right) bool { return held.may.fromRBAC && (changed || held.unsure) })
}

func (r *Reviewer) sweepStanding(ctx context.Context) {
	r.recheck(ctx, 1, func(held *right) bool { return held.standing && time.Since(held.checkedAt) > standingEvery })
}

// poll is for what ends without a sign: grants by their time, and rights from other authorizers.
func (r *Reviewer) poll(ctx context.Context) {
	var expiring []*holder
	r.mu.Lock()
	for _, held := range r.rights {
		for h := range held.holders {
			if r.expired(h.claims) {
				expiring = append(expiring, h)
			}
		}
	}
	r.mu.Unlock()
	for _, h := range expiring {
		h.end(errGrantExpired)
	}
	r.recheck(ctx, atOnce, func(held *right) bool { return !held.standing && held.may.fromOthers })
}

// recheck asks again for the rights that are due, so many at a time.
func (r *Reviewer) recheck(ctx context.Context, concurrency int, isDue func(*right) bool) {
	due := map[rightKey]right{}
	r.mu.Lock()
	for key, held := range r.rights {
		if isDue(held) {
			due[key], held.unsure = *held, false
		}
	}
	r.mu.Unlock()
	var checks errgroup.Group
	checks.SetLimit(concurrency)
	for key, held := range due {
		checks.Go(func() error {
			// A verb that is gained is found when a caller first uses it.
			may, err := r.decisions.verbs(ctx, held.user, held.scope, held.may.verbs)
			if err == nil {
				r.update(key, may)
				return nil
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			if still := r.rights[key]; still != nil {
				still.unsure = true
			}
			return nil
		})
	}
	_ = checks.Wait() // none fails
}

func (r *Reviewer) sweepBindings(ctx context.Context) {
	byPlace, counts := map[place][]binding{}, map[string]int{}
	r.mu.Lock()
	for b := range r.bindings {
		byPlace[b.place()] = append(byPlace[b.place()], b)
		counts[b.Resource]++
	}
	r.mu.Unlock()
	var checks errgroup.Group
	checks.SetLimit(atOnce)
	for at, doubtful := range byPlace {
		look := r.center.Peek
		if counts[at.resource] > pollUpTo {
			look = r.center.Inspect
		}
		look(at.gvr(), at.namespace, func(objects map[string]*record.Record, _ uint64) {
			doubtful = slices.DeleteFunc(doubtful, func(b binding) bool { return b.judge(objects[b.key()]) == nil })
		})
		for _, b := range doubtful {
			checks.Go(func() error {
				if err := r.confirm(ctx, b); protocol.CallerGone.Is(err) {
					r.endBinding(b, err)
				}
				return nil
			})
		}
	}
	_ = checks.Wait() // none fails
}
