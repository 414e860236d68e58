package sites

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// The pause between two histories doubles from firstPause, until one has lasted for longestPause.
const firstPause, longestPause, forbiddenPause = 200 * time.Millisecond, 3 * time.Second, 30 * time.Second

// follow passes the steps of one history after the other to apply, until ctx ends.
func follow(ctx context.Context, from *collection.Collection, apply func(*informer.Step)) {
	for pause := firstPause; ctx.Err() == nil; {
		began := time.Now()
		err := followOnce(ctx, from, apply)
		switch {
		case isForbidden(err):
			pause = min(2*pause, forbiddenPause)
		case time.Since(began) > longestPause:
			pause = firstPause
		default:
			pause = min(2*pause, longestPause)
		}
		select {
		case <-time.After(max(pause, from.ThrottledFor())):
		case <-ctx.Done():
		}
	}
}

func followOnce(ctx context.Context, from *collection.Collection, apply func(*informer.Step)) error {
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	history := informer.New(from)
	running.Go(func() { history.Run(ctx) })
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case s := <-history.Steps():
			apply(s)
			if s.Kind == informer.End {
				return s.Err
			}
			history.Taken(s)
		}
	}
}

func isForbidden(err error) bool {
	_, forbidden := errors.AsType[collection.PermissionError](err)
	return forbidden
}

// failures logs the first of each kind in a row.
type failures struct{ forbidden, other bool }

func (f *failures) log(err error, message string) {
	logged := &f.other
	if isForbidden(err) {
		logged = &f.forbidden
	}
	if !*logged && !protocol.Interrupted.Is(err) && !errors.Is(err, context.Canceled) {
		*logged = true
		klog.ErrorS(err, message)
	}
}

// signal wakes all who wait for something to happen again. Its zero value is ready for use.
type signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// wait must be called before looking at what may change.
func (s *signal) wait() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

func (s *signal) fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// until waits for a condition whose changes fire the signal.
func (s *signal) until(ctx context.Context, met func() bool) error {
	for {
		next := s.wait()
		if met() {
			return nil
		}
		select {
		case <-next:
		case <-ctx.Done():
			return fmt.Errorf("%w: %s", ErrUnknown, ctx.Err().Error())
		}
	}
}
