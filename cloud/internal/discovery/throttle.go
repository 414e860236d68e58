package discovery

import (
	"fmt"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// maxPause bounds what a Retry-After can ask for.
const maxPause = 10 * time.Minute

// pauseAfter returns how long an error asks its client to stay away, which is 0 for most.
func pauseAfter(err error) time.Duration {
	if seconds, given := apierrors.SuggestsClientDelay(err); given && seconds > 0 {
		return min(time.Duration(seconds)*time.Second, maxPause)
	}
	if apierrors.IsTooManyRequests(err) {
		return pollEvery
	}
	return 0
}

// throttle holds all reads back for as long as the apiserver has asked.
type throttle struct {
	mu    sync.Mutex
	until time.Time
	cause error
}

func (t *throttle) note(err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if pause := pauseAfter(err); pause > max(time.Until(t.until), 0) {
		t.until, t.cause = time.Now().Add(pause), err
	}
}

// check fails during a pause.
func (t *throttle) check() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if left := time.Until(t.until); left > 0 {
		return fmt.Errorf("the apiserver has asked the cloud to wait for %s more: %w", left.Round(time.Second), t.cause)
	}
	return nil
}
