package messagelayer

import (
	"context"
	"errors"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"k8s.io/klog/v2"
	"k8s.io/klog/v2/textlogger"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func idle(ctx context.Context) error {
	<-ctx.Done()
	return nil
}

func TestMessagesKeepTheirOrderFromTheFirstMoment(t *testing.T) {
	const count = 10_000
	l := New(t.Name())
	from, to := NewInbox[int](l, "from"), NewInbox[int](l, "to")
	ctx, stop := context.WithCancel(t.Context())
	next := 0
	from.Serve(func(int) {}, func(ctx context.Context) error {
		for i := range count {
			to.Send(i)
		}
		return idle(ctx)
	})
	to.Serve(func(i int) {
		if i != next {
			t.Errorf("got %d, want %d", i, next)
		}
		if next++; next == count {
			stop()
		}
	}, idle)
	l.Start(ctx)
	if err := l.Wait(); err != nil || next != count {
		t.Errorf("got %d messages, and %v", next, err)
	}
}

func TestOneModulesFailureStopsAllEvenWithFullInboxes(t *testing.T) {
	l, failure, full := New(t.Name()), errors.New("broken"), make(chan struct{})
	flooding, failing := NewInbox[int](l, "flooding"), NewInbox[int](l, "failing")
	flooding.Serve(func(int) {}, func(ctx context.Context) error {
		for i := 0; ctx.Err() == nil; i++ {
			if i == 1024 {
				close(full)
			}
			failing.Send(i)
		}
		return nil
	})
	failing.Serve(func(int) { <-l.ctx.Done() }, func(context.Context) error {
		<-full
		return failure
	})
	l.Start(t.Context())
	if err := l.Wait(); !errors.Is(err, failure) {
		t.Errorf("got %v", err)
	}
}

func TestFailureThatNobodyAwaitsIsLogged(t *testing.T) {
	var log strings.Builder
	klog.SetLogger(textlogger.NewLogger(textlogger.NewConfig(textlogger.Output(&log))))
	defer klog.ClearLogger()
	l := New(t.Name())
	NewInbox[int](l, "failing").Serve(func(int) {}, func(context.Context) error { return errors.New("broken") })
	l.Start(t.Context())
	<-l.done
	if !strings.Contains(log.String(), "broken") {
		t.Errorf("the log has %q", &log)
	}
}

func TestStopWaitsForModulesOnlyIfTheyHaveStarted(t *testing.T) {
	l, running, ended := New(t.Name()), make(chan struct{}), false
	NewInbox[int](l, "only").Serve(func(int) {}, func(ctx context.Context) error {
		close(running)
		<-ctx.Done()
		ended = true
		return nil
	})
	l.Start(t.Context())
	<-running
	if err := l.Stop(); err != nil || !ended {
		t.Errorf("got %v, and the module has ended: %t", err, ended)
	}
	if err := New("unstarted").Stop(); err != nil {
		t.Error(err)
	}
}
