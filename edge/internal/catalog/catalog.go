// Package catalog owns the list of the node's views. It decides which view answers a read, which
// is followed, which sleeps and which goes. What a view holds is its mirror's business.
package catalog

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/serve"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Options are a catalog's parts and settings.
type Options struct {
	Store  *store.Store
	Memory *memory.Budget
	Uplink *uplink.Uplink
	Grants Grants
	// AsNode tries to get the node's own grant for one of Held, which are always awake.
	AsNode func(context.Context, *selector.Selector) error
	Held   []*selector.Selector
	// Essential is nil unless the kubelet is behind the edge.
	Essential Essential

	// IdleTime is the longest that a view stays awake without a reader.
	IdleTime time.Duration
	// ResyncPeriod is the least time between two checks of a view.
	ResyncPeriod time.Duration
	// RefreshBudget is the bytes that dormant views may cost the link in a day.
	RefreshBudget int64
	// MaxViews and MaxViewsPerCaller bound the awake views.
	MaxViews, MaxViewsPerCaller int
	Registry                    prometheus.Registerer
}

// Grants knows the rights on which views can be held.
type Grants interface {
	// For returns a grant that contains the scope, or nil.
	For(*selector.Selector) []byte
	// Refused hears that the cloud did not take a grant for a scope.
	Refused(grant []byte, scope *selector.Selector, refusal error)
	// Unanswered hears that the cloud could not answer a subscription on a grant.
	Unanswered(grant []byte)
	// Touches says whether anybody may read any part of the scope.
	Touches(*selector.Selector) bool
	// Shrunk signals that rights were taken away, and Revoked says to which resources.
	Shrunk() <-chan struct{}
	Revoked() sets.Set[schema.GroupVersionResource]
}

// Catalog holds the views. All its fields are fixed, and each part has its own lock.
type Catalog struct {
	options   Options
	shared    *mirror.Shared
	index     *index
	floors    *floors
	unheld    *unheld
	declined  *declined
	refreshes *refreshBudget
	turns     *turns
	evictor   *evictor
	metrics   metrics
	mirrors   *serve.Background
	// admitting is held while a view is woken within the limits. It is taken before a view's lock.
	admitting sync.Mutex
}

// New takes over the stored views, and reads none of their objects.
func New(options Options) *Catalog {
	c := &Catalog{
		options: options, shared: mirror.NewShared(options.Store.Bodies, options.Memory), index: newIndex(options.Memory.Indexes),
		floors: newFloors(), unheld: loadUnheld(options.Store),
		declined: newDeclined(), refreshes: newRefreshBudget(options.RefreshBudget), turns: newTurns(), mirrors: serve.NewBackground(),
	}
	c.metrics = registerMetrics(c)
	c.evictor = &evictor{index: c.index, unheld: c.unheld, disk: options.Store.Views, online: options.Uplink.Online, evictions: c.metrics.evictions}
	for _, disk := range slices.Backward(options.Store.Views.All()) {
		stored := disk.Record()
		scope, err := selector.Parse(stored.Scope)
		// A view whose removal did not reach the disk has a newer successor.
		if err != nil || c.index.find(scope, stored.Metadata) != nil {
			options.Store.Views.Drop(disk)
			continue
		}
		c.index.obtain(scope, stored.Metadata, func() *view { return c.newView(scope, disk) })
		c.floors.begin(stored.Epoch)
	}
	return c
}

// Run keeps the views until ctx ends.
func (c *Catalog) Run(ctx context.Context) error {
	h := &housekeeper{Catalog: c}
	err := serve.All(ctx, h.run, (&refresher{c}).run)
	h.saveMarks()
	c.mirrors.Stop()
	_ = c.options.Store.Views.SaveMarks() // the store has logged it
	return err
}

// obtain finds the view with exactly this scope and form, or makes an empty one. It fails with a NotHeld.
func (c *Catalog) obtain(scope *selector.Selector, metadata bool, caller string) (*view, error) {
	if c.index.find(scope, metadata) == nil {
		if !c.evictor.makeRoomInIndex(scope, caller, c.mayPin(caller)) {
			return nil, &NotHeld{Cause: memory.ErrOverBudget}
		}
		klog.V(2).InfoS("Opening a view", "scope", scope.String())
	}
	return c.index.obtain(scope, metadata, func() *view { return c.newView(scope, c.options.Store.Views.New(scope.Scope(), metadata)) }), nil
}

// Holds says whether a view contains the scope.
func (c *Catalog) Holds(scope *selector.Selector) bool {
	return slices.ContainsFunc(c.index.near(scope), func(v *view) bool { return v.stored() && v.scope.Contains(scope) })
}

// HoldsAnyOf says whether there is any view of the resource.
func (c *Catalog) HoldsAnyOf(gvr schema.GroupVersionResource) bool {
	return slices.ContainsFunc(c.index.of(gvr.GroupResource()), func(v *view) bool { return v.stored() && v.scope.GVR() == gvr })
}

// Epoch counts the restores of the cluster that the node has seen. Versions compare only within one.
func (c *Catalog) Epoch() uint64 { return c.floors.presentEpoch() }

// Health returns an error while reads are forwarded because a budget has no room for them.
func (c *Catalog) Health() error { return c.declined.overBudget() }
