package dynamiccontroller

import (
	"context"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// writeWait bounds how long a write's answer is held for the informers.
	writeWait = 2 * time.Second
	// cacheDelay is how long the apiserver's own cache may take to have a write.
	cacheDelay = 500 * time.Millisecond
)

// Write is a write that the apiserver has acknowledged.
type Write struct {
	// Scope has no selector but for a name.
	Scope *selector.Selector
	// Version is 0 where the answer does not tell, as for a deletion. UID is the object's, if known.
	Version uint64
	UID     string
}

// Settle waits until the resource's handlers have seen a write, and tells the session's listeners so behind its events.
// It returns a version that includes the write, or 0 if it finds none. viewable is false for what cannot be listed.
func (c *HandlerCenter) Settle(ctx context.Context, session uint64, w Write) (version uint64, viewable bool) {
	if w.Version != 0 {
		return c.settleAt(ctx, session, w, nil), true
	}
	after, version, err := c.stateOf(ctx, w.Scope)
	switch {
	case apierrors.IsNotFound(err) || apierrors.IsMethodNotSupported(err) || protocol.Unsupported.Is(err):
		return 0, false
	case err != nil:
		return c.settleUnlisted(ctx, session, w), true
	}
	w.Version = version
	return c.settleAt(ctx, session, w, after), true
}

// stateOf returns the cluster's version now and, if there is a handler to compare them with, those of a scope's objects.
func (c *HandlerCenter) stateOf(ctx context.Context, scope *selector.Selector) (map[string]uint64, uint64, error) {
	// A write's answer waits for this.
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	t, _ := c.targetOf(scope.GVR(), scope.Scope().Namespace) // the write was within the limits
	if len(c.handlersOf(scope)) > 0 {
		return c.collectionOf(t).Versions(ctx, scope)
	}
	version, err := c.collectionOf(t).Current(ctx, scope)
	return nil, version, err
}

// Confirm tells a node how far a view must be to have a scope's present state. The caller has checked the node's right to the scope.
func (c *HandlerCenter) Confirm(stream *exchange.Stream, scope *selector.Selector) error {
	t, err := c.relayed(scope)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(stream.Context(), cluster.Timeout)
	defer cancel()
	present, version, err := c.collectionOf(t).Versions(ctx, scope)
	if err != nil {
		return err
	}
	version = c.settleAt(stream.Context(), stream.Session, Write{Scope: scope, Version: version}, present)
	stream.Send(&protocol.Confirmed{Version: version, Empty: len(present) == 0})
	return nil
}

// settleAt takes a handler to have the write at its version or, if after is given, when it shows those objects.
func (c *HandlerCenter) settleAt(ctx context.Context, session uint64, w Write, after map[string]uint64) uint64 {
	ctx, cancel := context.WithTimeout(ctx, writeWait)
	defer cancel()
	settled := w.Version
	for _, h := range c.handlersOf(w.Scope) {
		at, err := h.settle(ctx, session, w.Scope, func() bool { return h.version >= w.Version || after != nil && h.shows(w, after) })
		if err == nil {
			settled = min(settled, at)
		}
	}
	return settled
}

// settleUnlisted is for a cloud that cannot list the resource now, and has only its running watches to go by.
func (c *HandlerCenter) settleUnlisted(ctx context.Context, session uint64, w Write) (settled uint64) {
	cachedBy := time.Now().Add(cacheDelay)
	ctx, cancel := context.WithTimeout(ctx, bookmarkGrace)
	defer cancel()
	for _, h := range c.handlersOf(w.Scope) {
		h.informer.Nudge()
		at, err := h.settle(ctx, session, w.Scope, func() bool { return h.liveness.currentAt.After(cachedBy) || h.history.deleted(w.UID) })
		if err != nil {
			return 0
		}
		settled = max(settled, at)
	}
	return settled
}

// settle waits until seen says yes, then tells the session's listeners in a scope how far they are.
func (h *CommonResourceEventHandler) settle(ctx context.Context, session uint64, scope *selector.Selector, seen func() bool) (at uint64, err error) {
	err = h.await(ctx, func() bool {
		if !seen() {
			return false
		}
		at = h.version
		if audience := h.listeners.of(session, scope.InVersion(h.slot.collection.GVR.Version)); len(audience) > 0 {
			h.listeners.flush(audience, h.deliver)
			h.deliver(exchange.Delivery{To: addressesOf(audience), Frame: protocol.Encode(&protocol.Progress{Version: at})})
		}
		return true
	})
	return at, err
}

// handlersOf returns those that are current, in any version of a scope's resource.
func (c *HandlerCenter) handlersOf(scope *selector.Selector) (handlers []*CommonResourceEventHandler) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for t, s := range c.slots {
		if t.GVR.GroupResource() != scope.GVR().GroupResource() || t.Namespace != "" && t.Namespace != scope.Scope().Namespace {
			continue
		}
		if h := s.status.Load().ready; h != nil {
			handlers = append(handlers, h)
		}
	}
	return handlers
}

// shows says whether the handler has the state that followed a write. The
// cluster's version cannot tell: a quiet resource gets there only with a bookmark.
func (h *CommonResourceEventHandler) shows(w Write, after map[string]uint64) bool {
	matcher, err := h.shape.bind(w.Scope)
	if err != nil {
		return false
	}
	have := h.objects.selected(w.Scope, matcher)
	if len(have) != len(after) || slices.ContainsFunc(have, func(e *entry) bool { return after[e.key] != e.version }) {
		return false
	}
	// An absent object may be one whose creation is still to come.
	return w.UID == "" || len(have) > 0 || h.history.deleted(w.UID)
}
