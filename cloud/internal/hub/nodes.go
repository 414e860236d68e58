package hub

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/metarelay/metarelay/internal/post"
)

// Link describes a node's connection.
type Link struct {
	Machine                   Machine
	Since, CertificateExpires time.Time
}

// OnChange sets who hears that a node's Link has come, changed or gone. Call it before Run.
func (h *Hub) OnChange(changed func(node string)) { h.changed = changed }

func (h *Hub) sessionOf(node string) *session {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return h.byNode[node]
}

// Link returns a node's connection to this replica, if it has one.
func (h *Hub) Link(node string) (Link, bool) {
	if s := h.sessionOf(node); s != nil {
		return Link{s.machine, s.since, s.cert.Load().NotAfter}, true
	}
	return Link{}, false
}

// Nodes returns the names of the linked nodes, in order.
func (h *Hub) Nodes() []string {
	h.mu.RLock()
	defer h.mu.RUnlock()
	return slices.Sorted(maps.Keys(h.byNode))
}

// Send sends a message to a module on a node, and waits for its receipt.
func (h *Hub) Send(ctx context.Context, node, module string, content []byte) error {
	var line *post.Line
	if s := h.sessionOf(node); s != nil {
		line = s.line
	}
	if err := line.Send(ctx, module, content); err != nil {
		return fmt.Errorf("node %q: %w", node, err)
	}
	return nil
}
