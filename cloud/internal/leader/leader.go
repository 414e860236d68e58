// Package leader runs a job on one replica at a time, under a Lease.
package leader

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

const (
	leaseName      = "metarelay-leader"
	releaseTimeout = time.Second
)

// Timing is the usual three settings of an election.
type Timing struct{ LeaseDuration, RenewDeadline, RetryPeriod time.Duration }

// Check names the flags that are at odds.
func (t Timing) Check() (err error) {
	// A Lease holds whole seconds.
	if t.LeaseDuration.Truncate(time.Second) <= t.RenewDeadline {
		err = errors.New("--leader-elect-lease-duration, in whole seconds, must be longer than --leader-elect-renew-deadline")
	}
	if t.RetryPeriod <= 0 || float64(t.RenewDeadline) <= leaderelection.JitterFactor*float64(t.RetryPeriod) {
		err = errors.Join(err, fmt.Errorf("--leader-elect-retry-period must be positive, and --leader-elect-renew-deadline more than %v times as long", leaderelection.JitterFactor))
	}
	return err
}

// Election is one replica's part in the election.
type Election struct {
	Timing
	Leases              coordinationv1.LeasesGetter
	Namespace, Identity string
}

// Run calls lead for each term that this replica wins, with a context that ends with the term.
// It returns when ctx ends or lead fails.
func (e Election) Run(ctx context.Context, lead func(context.Context) error) error {
	lock := &resourcelock.LeaseLock{
		LeaseMeta: metav1.ObjectMeta{Namespace: e.Namespace, Name: leaseName}, Client: e.Leases,
		LockConfig: resourcelock.ResourceLockConfig{Identity: e.Identity},
	}
	defer e.release(ctx, lock)
	for ctx.Err() == nil {
		if err := e.term(ctx, lock, lead); err != nil {
			return err
		}
	}
	return nil
}

func (e Election) term(ctx context.Context, lock resourcelock.Interface, lead func(context.Context) error) error {
	won, over := make(chan context.Context, 1), make(chan struct{})
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: stoppableLock{lock}, LeaseDuration: e.LeaseDuration, RenewDeadline: e.RenewDeadline, RetryPeriod: e.RetryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(term context.Context) { won <- term }, OnStoppedLeading: func() { close(over) },
		},
	})
	if err != nil {
		return err
	}
	ctx, resign := context.WithCancel(ctx)
	defer func() { resign(); <-over }()
	go elector.Run(ctx)
	select {
	case <-over:
		return nil
	case term := <-won:
		klog.InfoS("This replica leads", "replica", e.Identity)
		defer klog.InfoS("This replica no longer leads", "replica", e.Identity)
		return lead(term)
	}
}

// release spares a successor the wait. The elector's own would come before the job has stopped.
func (e Election) release(ctx context.Context, lock resourcelock.Interface) {
	// client-go would log an answer that the timeout cuts short as an error.
	ctx, cancel := context.WithTimeout(cluster.Quiet(context.WithoutCancel(ctx)), releaseTimeout)
	defer cancel()
	if held, _, err := lock.Get(ctx); err == nil && held.HolderIdentity == e.Identity {
		held.HolderIdentity = ""
		_ = lock.Update(ctx, *held) // otherwise it expires
	}
}
