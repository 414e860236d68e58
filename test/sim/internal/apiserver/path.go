package apiserver

import (
	"context"
	"sync/atomic"
)

// Path is one client's way to the apiserver. The zero value is open.
type Path struct {
	// Requests holds up all that goes either way, and Watches only what watches send.
	Requests, Watches Gate
}

// Gate holds things up while it is shut.
type Gate struct{ opened atomic.Pointer[chan struct{}] }

// Shut must not be called again before open.
func (g *Gate) Shut() (open func()) {
	opened := make(chan struct{})
	g.opened.Store(&opened)
	return func() { close(opened) }
}

// pass returns false if ctx ends first.
func (g *Gate) pass(ctx context.Context) bool {
	if opened := g.opened.Load(); opened != nil {
		select {
		case <-*opened:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}
