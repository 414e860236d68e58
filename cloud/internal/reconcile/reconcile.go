// Package reconcile runs a controller that looks for objects which are not as they should be, and mends them at a bounded rate.
package reconcile

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/summary"
)

const (
	workers = 4
	// rateShare is the objects that one controller mends in a second, as a part of --kube-api-qps.
	rateShare, burst = 0.2, 10

	firstRetry, longestRetry = 100 * time.Millisecond, 5 * time.Minute
	// A conflict is over in a try or two. What fails more often is logged, but no more often than logEvery.
	quietFailures, logEvery = 4, time.Hour
)

// Findings are the result of one look at all objects.
type Findings struct {
	// Wrong are the objects to mend, the most urgent first.
	Wrong []summary.Key
	// Next, unless zero, is when time alone changes the findings.
	Next time.Time
	// Finished ends the loop.
	Finished bool
}

// LookAgainAt brings Next forward to a time, unless that is zero.
func (f *Findings) LookAgainAt(at time.Time) {
	if !at.IsZero() && (f.Next.IsZero() || at.Before(f.Next)) {
		f.Next = at
	}
}

// Loop is one controller's work. Its queue has at most one entry for each object.
type Loop struct {
	Controller string
	Pace       *rate.Limiter
	// Look reads only memory. It is called after Changed was raised, on one goroutine.
	Changed *summary.Signal
	Look    func() Findings
	// Mend must look for itself whether the object is still wrong. It is tried until it returns nil.
	Mend func(context.Context, summary.Key) error
}

// NewPace returns one controller's share of the cloud's rate limit.
func NewPace(c *cluster.Cluster) *rate.Limiter {
	return rate.NewLimiter(rate.Limit(c.Config.RateLimiter.QPS()*rateShare), burst)
}

// Run returns when a look finds the work finished or ctx ends, and no Mend is under way.
func (l Loop) Run(ctx context.Context) {
	queue := workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[summary.Key](firstRetry, longestRetry))
	complaints := &rate.Sometimes{Interval: logEvery}
	var working sync.WaitGroup
	defer working.Wait()
	defer queue.ShutDown()
	for range workers {
		working.Go(func() { l.work(ctx, queue, complaints) })
	}
	cancelAlarm := func() {}
	defer func() { cancelAlarm() }()
	l.Changed.Until(ctx, func() bool {
		found := l.Look()
		for _, key := range found.Wrong {
			// One that has failed keeps its place.
			if queue.NumRequeues(key) == 0 {
				queue.Add(key)
			}
		}
		cancelAlarm()
		cancelAlarm = l.Changed.RaiseAt(found.Next)
		return found.Finished
	})
}

func (l Loop) work(ctx context.Context, queue workqueue.TypedRateLimitingInterface[summary.Key], complaints *rate.Sometimes) {
	for key, over := queue.Get(); !over && !queue.ShuttingDown(); key, over = queue.Get() {
		err := l.mend(ctx, key)
		failures := queue.NumRequeues(key)
		switch {
		case err == nil:
			queue.Forget(key)
			if failures > 0 {
				l.Changed.Raise() // a look may have passed it over
			}
		case ctx.Err() == nil:
			if failures >= quietFailures {
				complaints.Do(func() {
					klog.ErrorS(err, "A controller cannot change an object, and keeps trying", "controller", l.Controller, "object", key.String())
				})
			}
			queue.AddRateLimited(key)
		}
		queue.Done(key)
	}
}

func (l Loop) mend(ctx context.Context, key summary.Key) error {
	if err := l.Pace.Wait(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	return l.Mend(ctx, key)
}

// Retry makes a call, less and less often, until it works. It returns false if ctx ends first.
func Retry(ctx context.Context, call func(context.Context) error) bool {
	const first, longest = time.Second, 2 * time.Minute
	for pause := first; ; pause = min(2*pause, longest) {
		err := call(cluster.Quiet(ctx))
		if err == nil {
			return true
		}
		klog.V(1).InfoS("A controller waits", "cause", err.Error())
		select {
		case <-time.After(max(pause, cluster.RetryAfter(err))):
		case <-ctx.Done():
			return false
		}
	}
}
