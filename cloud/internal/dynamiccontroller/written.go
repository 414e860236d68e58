package dynamiccontroller

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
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

// Settle waits until the resource's handlers have seen a write, and tells the session's listeners
// so behind its events. It returns a version that includes the write, or 0 if it may not find one.
func (c *HandlerCenter) Settle(ctx context.Context, session uint64, w Write) (uint64, error) {
	if w.Version != 0 {
		return c.settleAt(ctx, session, w, nil), nil
	}
	after, version, err := c.versionsIn(ctx, w.Scope, len(c.handlersOf(w.Scope)) > 0)
	if apierrors.IsForbidden(err) {
		return c.settleUnlisted(ctx, session, w), nil
	}
	if err != nil {
		return 0, err
	}
	w.Version = version
	return c.settleAt(ctx, session, w, after), nil
}

// Confirm tells a node how far a view must be to have a scope's present state. The caller has checked the node's right to the scope.
func (c *HandlerCenter) Confirm(stream *exchange.Stream, scope *selector.Selector) error {
	_, outside := c.targetOf(scope.GVR(), scope.Scope().Namespace)
	if err := cmp.Or(c.limits.Resource(scope.GVR().GroupResource()), outside); err != nil {
		return err
	}
	present, version, err := c.versionsIn(stream.Context(), scope, true)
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

// settleUnlisted is for a cloud that may no longer list the resource, and has only its running watches to go by.
func (c *HandlerCenter) settleUnlisted(ctx context.Context, session uint64, w Write) (settled uint64) {
	cachedBy := time.Now().Add(cacheDelay)
	ctx, cancel := context.WithTimeout(ctx, bookmarkGrace)
	defer cancel()
	for _, h := range c.handlersOf(w.Scope) {
		signal(h.source.nudge)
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
		if h.resource == nil || !seen() {
			return false
		}
		at = h.version
		if audience := h.listeners.of(session, scope.InVersion(h.source.api.gvr.Version)); len(audience) > 0 {
			h.center.deliver(exchange.Delivery{To: audience, Frame: protocol.Encode(&protocol.Progress{Version: at})})
		}
		return true
	})
	return at, err
}

func (c *HandlerCenter) handlersOf(scope *selector.Selector) (handlers []*CommonResourceEventHandler) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for t, s := range c.handlers {
		if t.gvr.GroupResource() == scope.GVR().GroupResource() && (t.namespace == "" || t.namespace == scope.Scope().Namespace) {
			handlers = append(handlers, s.handler)
		}
	}
	return handlers
}

// versionsIn returns the cluster's version now and, if wanted, that of each object in a scope.
func (c *HandlerCenter) versionsIn(ctx context.Context, scope *selector.Selector, wanted bool) (map[string]uint64, uint64, error) {
	query := scope.Query()
	if !wanted {
		query.Set("limit", "1")
	}
	request := c.cluster.Request(scope.Path(), query).SetHeader("Accept", "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json")
	body, err := cluster.ReadAll(ctx, request, maxPageBytes)
	if err != nil {
		return nil, 0, err
	}
	var list metav1.PartialObjectMetadataList
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, 0, err
	}
	versions := map[string]uint64{}
	for _, item := range list.Items {
		versions[record.Key(item.Namespace, item.Name)], _ = record.ParseVersion(item.ResourceVersion) // 0 equals no record's
	}
	version, err := record.ParseVersion(list.ResourceVersion)
	return versions, version, unsupportedIf(err)
}

// shows says whether the handler has the state that followed a write. The
// cluster's version cannot tell: a quiet resource gets there only with a bookmark.
func (h *CommonResourceEventHandler) shows(w Write, after map[string]uint64) bool {
	matcher, err := w.Scope.Bind(h.resource)
	if err != nil {
		return false
	}
	have := h.objects.selected(w.Scope, matcher)
	if len(have) != len(after) || slices.ContainsFunc(have, func(r *record.Record) bool { return after[r.Key] != r.Version }) {
		return false
	}
	// An absent object may be one whose creation is still to come.
	return w.UID == "" || len(have) > 0 || h.history.deleted(w.UID)
}
