package cluster

import (
	"context"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// maxRetryAfter keeps one odd answer from stopping a job for days.
const maxRetryAfter = 10 * time.Minute

// RetryAfter is how long an error of the apiserver's asks its client to wait. It is 0 unless that is a 429 or has a Retry-After.
func RetryAfter(err error) time.Duration {
	if seconds, _ := apierrors.SuggestsClientDelay(err); seconds > 0 {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter)
	}
	if apierrors.IsTooManyRequests(err) {
		return time.Second
	}
	return 0
}

// Throttle holds one job's calls back for as long as the apiserver has asked. Its zero value holds none.
type Throttle struct {
	mu    sync.Mutex
	until time.Time
	cause error
}

// Note takes the outcome of a call.
func (t *Throttle) Note(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	// An apiserver whose cache lags asks for a wait too, but that concerns the one version.
	if wait := RetryAfter(err); wait > max(time.Until(t.until), 0) && !apierrors.IsTimeout(err) {
		t.until, t.cause = time.Now().Add(wait), err
	}
}

// Left returns the rest of the wait and, until that is over, the error that asked for it.
func (t *Throttle) Left() (time.Duration, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if left := time.Until(t.until); left > 0 {
		return left, t.cause
	}
	return 0, nil
}

// Do makes a call once, or fails at once during a wait. A typed client would sit the wait out, and its caller with it.
func (t *Throttle) Do(ctx context.Context, call *rest.Request, into runtime.Object) error {
	if _, err := t.Left(); err != nil {
		return err
	}
	err := call.MaxRetries(0).Do(ctx).Into(into)
	t.Note(err)
	return err
}
