package dynamiccontroller

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// writeWait bounds how long a write's answer is held for the informers.
const writeWait = 2 * time.Second

// Write is a write that the apiserver has acknowledged.
type Write struct {
	// Scope has no selector but for a name.
	Scope *selector.Selector
	// Version is 0 where the answer does not tell, as for a deletion. UID is the object's, if known.
	Version uint64
	UID     string
}

// Settle waits until the resource's handlers have seen a write, and tells the
// session's listeners so behind its events. It returns a version that includes the write.
func (c *HandlerCenter) Settle(ctx context.Context, session uint64, w Write) (uint64, error) {
	handlers := c.handlersOf(w.Scope)
	version := w.Version
	var after map[string]uint64
	if version == 0 {
		var err error
		if after, version, err = c.versionsIn(ctx, w.Scope, len(handlers) > 0); err != nil {
			return 0, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, writeWait)
	defer cancel()
	settled := version
	for _, h := range handlers {
		var at uint64
		err := h.await(ctx, func() bool {
			if at = h.version; h.resource == nil || at < version && (after == nil || !h.shows(w, after)) {
				return false
			}
			if audience := h.listeners.of(session, w.Scope.InVersion(h.source.api.gvr.Version)); len(audience) > 0 {
				c.deliver(exchange.Delivery{To: audience, Frame: protocol.Encode(&protocol.Progress{Version: at})})
			}
			return true
		})
		if err == nil {
			settled = min(settled, at)
		}
	}
	return settled, nil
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
	if w.UID == "" || len(have) > 0 {
		return true
	}
	// An absent object may be one whose creation is still to come.
	for _, e := range slices.Backward(h.history.events) {
		if e.new == nil && e.old != nil && e.old.UID == w.UID {
			return true
		}
	}
	return false
}
