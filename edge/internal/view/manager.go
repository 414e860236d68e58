// Package view owns what the node holds: it picks or opens the view that answers
// a read, keeps awake views current, and lets unused ones go dormant and go.
//
// A change is committed before it is published, so nothing that a reader has seen
// is lost to a crash.
package view

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Options are a manager's settings.
type Options struct {
	// IdleTime is how long a view stays awake without a reader.
	IdleTime time.Duration
	// ResyncPeriod is the least time between two checks of a view.
	ResyncPeriod time.Duration
	// DiskBudget bounds the JSON of all views together.
	DiskBudget int64
	// MaxViews and MaxViewsPerCaller bound the awake views.
	MaxViews, MaxViewsPerCaller int
	// Held are always awake.
	Held []*selector.Selector
	// AsNode tries to get the node's own grant for one of them.
	AsNode   func(context.Context, *selector.Selector) error
	Registry prometheus.Registerer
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

// Manager holds the views.
type Manager struct {
	// Fixed.
	options     Options
	store       *store.Store
	uplink      *uplink.Uplink
	grants      Grants
	metrics     metrics
	untidy      chan struct{}
	ctx         context.Context
	cancel      context.CancelFunc
	following   sync.WaitGroup
	stagedBytes atomic.Int64

	// mu guards the views too. It is never held across the disk or the bus.
	mu     sync.Mutex
	views  map[shelf][]*view
	awake  map[*view]struct{}
	bytes  int64
	lastID int64
	// written is, by resource, a version that includes the node's latest write.
	written map[schema.GroupResource]uint64
}

// shelf groups views so that a read looks at few: there may be thousands for single names.
type shelf struct {
	gvr  schema.GroupVersionResource
	name string
}

func shelfOf(s *selector.Selector) shelf { return shelf{s.GVR(), s.Exact(selector.NameField)} }

// NewManager takes over the stored views. Those that were awake wake again.
func NewManager(options Options, s *store.Store, stored []store.View, u *uplink.Uplink, grants Grants) *Manager {
	m := &Manager{
		options: options, store: s, uplink: u, grants: grants, untidy: make(chan struct{}, 1),
		views: map[shelf][]*view{}, awake: map[*view]struct{}{}, written: map[schema.GroupResource]uint64{},
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.registerMetrics()
	for _, found := range slices.Backward(stored) {
		m.lastID = max(m.lastID, found.ID)
		scope, err := selector.Parse(found.Scope)
		// A view whose removal did not reach the disk has a successor with a higher ID.
		if err != nil || m.find(scope) != nil {
			s.Drop(found.ID)
			continue
		}
		m.add(scope, found)
	}
	return m
}

// Run keeps the views until ctx ends.
func (m *Manager) Run(ctx context.Context) error {
	m.mu.Lock()
	for _, scope := range m.options.Held {
		m.obtain(scope).held = true
	}
	for v := range m.all() {
		if v.held || v.stored.Awake && len(m.awake) < m.options.MaxViews {
			v.touch()
			v.wake(false)
			v.startIdling()
		}
	}
	m.mu.Unlock()

	var checking sync.WaitGroup
	checking.Go(func() { m.resync(ctx) })
	m.keepHouse(ctx)
	checking.Wait()
	_ = m.mark(nil) // the store has logged it

	m.mu.Lock()
	m.cancel()
	for v := range m.awake {
		v.sleep()
	}
	m.mu.Unlock()
	m.following.Wait()
	return nil
}

func (m *Manager) all() iter.Seq[*view] {
	return func(yield func(*view) bool) {
		for _, views := range m.views {
			for _, v := range views {
				if !yield(v) {
					return
				}
			}
		}
	}
}

// near returns the views that could contain a scope.
func (m *Manager) near(scope *selector.Selector) []*view {
	views := m.views[shelf{gvr: scope.GVR()}]
	if named := shelfOf(scope); named.name != "" {
		return slices.Concat(views, m.views[named])
	}
	return views
}

func (m *Manager) find(scope *selector.Selector) *view {
	for _, v := range m.views[shelfOf(scope)] {
		if v.selector.Scope() == scope.Scope() {
			return v
		}
	}
	return nil
}

// obtain finds the view with exactly this scope, or makes an empty one.
func (m *Manager) obtain(scope *selector.Selector) *view {
	if v := m.find(scope); v != nil {
		return v
	}
	m.lastID++
	klog.V(2).InfoS("Opening a view", "scope", scope.String())
	return m.add(scope, store.View{ID: m.lastID, Description: store.Description{Scope: scope.Scope()}, Marks: store.Marks{Needs: m.written[scope.GVR().GroupResource()]}})
}

func (m *Manager) add(scope *selector.Selector, stored store.View) *view {
	v := &view{manager: m, selector: scope, stored: stored, changed: make(chan struct{}), checkAt: m.nextCheck()}
	m.views[shelfOf(scope)] = append(m.views[shelfOf(scope)], v)
	m.bytes += v.size()
	return v
}

// remove forgets a view. Whoever holds its writing lock takes it off the disk.
func (m *Manager) remove(v *view) {
	if v.removed {
		return
	}
	v.removed = true
	m.bytes -= v.size()
	key := shelfOf(v.selector)
	// A copy, as the views may be being iterated over.
	if m.views[key] = slices.DeleteFunc(slices.Clone(m.views[key]), func(other *view) bool { return other == v }); len(m.views[key]) == 0 {
		delete(m.views, key)
	}
	if v.content != nil {
		v.content.finish(ErrExpired)
	}
	v.sleep()
}

func (m *Manager) release(v *view) {
	m.mu.Lock()
	defer m.mu.Unlock()
	v.leave()
}

func (v *view) leave() {
	v.readers--
	v.touch()
	v.startIdling()
}

// Holds says whether a view contains the scope.
func (m *Manager) Holds(scope *selector.Selector) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.ContainsFunc(m.near(scope), func(v *view) bool { return v.ready() && v.selector.Contains(scope) })
}

// HoldsAnyOf says whether there is any view of the resource.
func (m *Manager) HoldsAnyOf(gvr schema.GroupVersionResource) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, views := range m.views {
		if key.gvr == gvr && slices.ContainsFunc(views, (*view).ready) {
			return true
		}
	}
	return false
}
