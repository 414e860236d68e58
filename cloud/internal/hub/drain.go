package hub

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"
)

const (
	// drainNotice is for load balancers to see that the replica is unready, before nodes come back through them.
	drainNotice = 2 * time.Second
	// drainStep is the longest pause between two nodes, so that a replica with few stops soon.
	drainStep = 250 * time.Millisecond
)

var errDraining = errors.New("this replica is shutting down")

// Admitting returns an error once the hub drains.
func (h *Hub) Admitting() error {
	h.mu.RLock()
	defer h.mu.RUnlock()
	if h.closed {
		return errDraining
	}
	return nil
}

// Drain admits no more nodes, and lets the linked ones go one by one, within a time.
func (h *Hub) Drain(ctx context.Context, within time.Duration) {
	h.mu.Lock()
	h.closed = true
	sessions := slices.Collect(maps.Values(h.sessions))
	h.mu.Unlock()
	if len(sessions) == 0 {
		return
	}
	klog.InfoS("Letting the nodes go", "nodes", len(sessions))
	notice := min(drainNotice, within/4)
	first, step := time.Now().Add(notice), min((within-notice)/time.Duration(len(sessions)), drainStep)
	for i, s := range sessions {
		select {
		case <-time.After(time.Until(first.Add(time.Duration(i) * step))):
		case <-ctx.Done():
		}
		s.stop(errDraining)
	}
}
