package discovery

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/issuer"
)

// A right that has ended matters more than one that has begun.
const askAllowedEvery, askRefusedEvery = 30 * time.Second, 2 * time.Minute

type verdict struct {
	access  issuer.Access
	allowed bool
	dueAt   time.Time
}

// readers keeps the apiserver's word on who may read the issuer's documents.
type readers struct {
	// Fixed.
	allows   func(context.Context, issuer.Access) (bool, error)
	throttle cluster.Throttle
	first    sync.Once

	mu       sync.Mutex
	verdicts []verdict
}

func newReaders(allows func(context.Context, issuer.Access) (bool, error)) *readers {
	r := &readers{allows: allows}
	for _, class := range []issuer.Class{issuer.ServiceAccounts, issuer.OtherUsers, issuer.Anonymous} {
		for _, path := range issuer.Paths() {
			r.verdicts = append(r.verdicts, verdict{access: issuer.Access{Path: path, Class: class}})
		}
	}
	return r
}

// current waits briefly for the first answers, so that a replica's start takes no right from the nodes.
func (r *readers) current(ctx context.Context) (allowed issuer.Readers) {
	r.begin(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, v := range r.verdicts {
		if v.allowed {
			allowed = append(allowed, v.access)
		}
	}
	return allowed
}

func (r *readers) begin(ctx context.Context) {
	r.first.Do(func() {
		ctx, cancel := context.WithTimeout(ctx, readTimeout)
		defer cancel()
		r.askDue(ctx)
	})
}

// run asks again until ctx ends.
func (r *readers) run(ctx context.Context) error {
	r.begin(ctx)
	wait.UntilWithContext(ctx, r.askDue, pollEvery)
	return nil
}

// askDue leaves a verdict as it was if the apiserver cannot say. No two calls overlap, so it reads without the lock.
func (r *readers) askDue(ctx context.Context) {
	for i, v := range r.verdicts {
		pause, _ := r.throttle.Left()
		if time.Now().Before(v.dueAt) || ctx.Err() != nil || pause > 0 {
			continue
		}
		allowed, err := r.allows(ctx, v.access)
		if err != nil {
			klog.V(1).InfoS("Cannot find out who may read the issuer's documents", "path", v.access.Path, "group", v.access.Class, "err", err)
			r.throttle.Note(err)
			continue
		}
		v.allowed, v.dueAt = allowed, time.Now().Add(askRefusedEvery)
		if allowed {
			v.dueAt = time.Now().Add(askAllowedEvery)
		}
		r.mu.Lock()
		r.verdicts[i] = v
		r.mu.Unlock()
	}
}
