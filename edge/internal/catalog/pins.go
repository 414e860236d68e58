package catalog

import (
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// maxPinned is far above the Secrets, ConfigMaps and claims of a full node's pods. Beyond it, an essential caller is like any other.
const maxPinned = 1024

// Essential tells of the callers without whom the node cannot boot. The views that they read are pinned: always
// awake, never evicted, outside the limits on views, and free to take any other view's room.
type Essential interface {
	// Is says whether a user is one of them.
	Is(caller string) bool
	// Needs says whether any of them may need a view of the scope for that.
	Needs(*selector.Selector) bool
}

func (c *Catalog) essential(caller string) bool {
	return c.options.Essential != nil && c.options.Essential.Is(caller)
}

func (v *view) pinned() bool { return v.catalog.options.Essential != nil && v.record().Pinned }

// held keeps a view awake, and on the disk.
func (v *view) held() bool { return v.configured || v.pinned() }

func (c *Catalog) pinnedViews() []*view {
	if c.options.Essential == nil {
		return nil
	}
	return slices.DeleteFunc(c.index.all(), func(v *view) bool { return !v.pinned() })
}

// mayPin says whether a caller's next view would be pinned.
func (c *Catalog) mayPin(caller string) bool {
	return c.essential(caller) && len(c.pinnedViews()) < maxPinned
}

// worthPinning is false for a scope that a wider held view has anyway.
func (c *Catalog) worthPinning(scope *selector.Selector, metadata bool) bool {
	wider := func(v *view) bool {
		return v.held() && v.stored() && v.serves(scope, metadata) && !v.is(scope, metadata)
	}
	return !slices.ContainsFunc(c.index.near(scope), wider) && c.options.Essential.Needs(scope)
}

// pinFor sees to it that a held view can answer a read. Another caller's wider view will not do, as that may go.
func (c *Catalog) pinFor(q *Query, answering *view) {
	if !c.essential(q.Caller) || answering.pinned() {
		return
	}
	fetchable := answering.is(q.Scope, q.Metadata) || c.options.Uplink.Online()
	if !fetchable || !c.worthPinning(q.Scope, q.Metadata) || !c.mayPin(q.Caller) {
		return
	}
	v, err := c.obtain(q.Scope, q.Metadata, q.Caller)
	if err != nil || v.pinned() {
		return
	}
	v.setPinned(true)
	_ = c.wake(v, q.Caller, full) // no limit holds for it
}

func (v *view) setPinned(pinned bool) {
	v.replica.Disk.Mark(func(marks *store.Marks) { marks.Pinned = pinned })
	_ = v.catalog.options.Store.Views.SaveMarks(v.replica.Disk) // the store's health reports it
}

func (v *view) unpin() {
	klog.V(2).InfoS("Unpinning a view", "scope", v.scope.String())
	v.setPinned(false)
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.life == awake {
		v.startIdling()
	}
}

// abandoned says that a view is empty, and has not been read for long. A full one may be read only at a boot, as a claim is.
// So may the absence of a Secret or ConfigMap that is optional for a pod. The right to those ends with the pod, and the pin with it.
func (v *view) abandoned() bool {
	if resource := v.scope.GVR().GroupResource().String(); resource == "secrets" || resource == "configmaps" {
		return false
	}
	stored := v.record()
	return stored.Objects == 0 && v.peek().readers == 0 && time.Since(stored.UsedAt) > 2*v.catalog.options.ResyncPeriod
}
