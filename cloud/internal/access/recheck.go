package access

import (
	"context"
	"slices"
	"sync"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
)

const (
	// RBAC is looked at this often. A change is acted on at the next look, when the apiserver's authorizer has it too.
	lookEvery = 1750 * time.Millisecond
	// A round that takes longer than replanAfter is planned again, so that a right which has come due gets its turn.
	replanAfter = 2 * time.Second
)

// rechecker asks about the held rights again when they are due.
type rechecker struct {
	rights *rights
	center *dynamiccontroller.HandlerCenter
}

func (r *rechecker) run(ctx context.Context) {
	var jobs sync.WaitGroup
	defer jobs.Wait()
	for of := range classes {
		places, every := int64(atOnce), planEvery
		if of == forBeingANode {
			places, every = 1, replanAfter
		}
		jobs.Go(func() {
			checks := newLane(places)
			defer checks.wait()
			wait.NonSlidingUntilWithContext(ctx, func(ctx context.Context) { r.round(ctx, of, checks) }, every)
		})
	}
	r.followRBAC(ctx)
}

func (r *rechecker) round(ctx context.Context, of class, checks *lane) {
	began := time.Now()
	for _, held := range r.rights.due(of) {
		if time.Since(began) > replanAfter {
			return
		}
		r.rights.setChecking(held, true)
		checks.start(ctx, func() {
			defer r.rights.setChecking(held, false)
			epoch := r.rights.decisions.epoch.Load()
			// A verb that is gained is found when a caller first uses it.
			answers := r.rights.decisions.decideAll(ctx, held.user, r.rights.verbsOf(held), held.scope)
			r.rights.update(held.key, answers, epoch)
		})
	}
}

func (r *rechecker) followRBAC(ctx context.Context) {
	seen, changed, actedAt := r.rbac(), false, time.Now()
	wait.UntilWithContext(ctx, func(context.Context) {
		blind := slices.Contains(seen, 0)
		if changed || blind && time.Since(actedAt) >= pollEvery-lookEvery {
			r.rights.rbacChanged()
			actedAt = time.Now()
		}
		now := r.rbac()
		seen, changed = now, !slices.Equal(now, seen)
	}, lookEvery)
}

// rbac returns the version of the last change of each part of RBAC, or 0 if it cannot be watched.
func (r *rechecker) rbac() (state []uint64) {
	inspect := func(resource, namespace string) {
		state = append(state, r.center.Inspect(rbacv1.SchemeGroupVersion.WithResource(resource), namespace).LastChange())
	}
	inspect("clusterroles", "")
	inspect("clusterrolebindings", "")
	for _, namespace := range r.center.Namespaces() {
		inspect("roles", namespace)
		inspect("rolebindings", namespace)
	}
	return state
}
