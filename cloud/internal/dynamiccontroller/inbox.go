package dynamiccontroller

import (
	"context"
	"slices"
)

// inbox is how other goroutines get at what a handler's goroutine owns.
type inbox struct {
	// Fixed.
	commands chan func()
	done     chan struct{}

	err error // set before done is closed

	// Owned by the handler's goroutine.
	waiters []*waiter
	// refusing is the error for all who come while the handler is paused.
	refusing error
}

// waiter waits for the handler's state to meet a condition.
type waiter struct {
	met    func() bool
	result chan error
}

func newInbox() *inbox { return &inbox{commands: make(chan func()), done: make(chan struct{})} }

// do runs a command in the handler's goroutine, and waits for it.
func (in *inbox) do(command func()) error {
	ran := make(chan struct{})
	select {
	case in.commands <- func() { defer close(ran); command() }:
		<-ran
		return nil
	case <-in.done:
		return in.err
	}
}

// await waits until met, which runs in the handler's goroutine, says yes. It fails if the handler is paused.
func (in *inbox) await(ctx context.Context, met func() bool) error {
	w := &waiter{met: met, result: make(chan error, 1)}
	if err := in.do(func() { in.waiters = append(in.waiters, w) }); err != nil {
		return err
	}
	select {
	case err := <-w.result:
		return err
	case <-in.done:
		return in.err
	case <-ctx.Done():
	}
	// On a busy replica the time may be up although the condition was met at once.
	_ = in.do(func() { in.waiters = slices.DeleteFunc(in.waiters, func(other *waiter) bool { return other == w }) }) // an ended handler has no waiters
	select {
	case err := <-w.result:
		return err
	default:
		return ctx.Err()
	}
}

func (in *inbox) wakeWaiters() {
	in.waiters = slices.DeleteFunc(in.waiters, func(w *waiter) bool {
		over := in.refusing != nil || w.met()
		if over {
			w.result <- in.refusing
		}
		return over
	})
}

// refuse fails every wait from now on, or with nil no longer.
func (in *inbox) refuse(err error) { in.refusing = err }

func (in *inbox) close(err error) {
	in.err = err
	close(in.done)
}
