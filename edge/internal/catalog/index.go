package catalog

import (
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/pkg/selector"
)

// index finds views. Its lock covers nothing else, and the slices that it returns are the caller's.
type index struct {
	account *memory.Account

	mu sync.RWMutex
	// byResource has each resource's views by the one name that they select, or "". There may be thousands for single names.
	byResource map[schema.GroupResource]map[string][]*view
	// memory is what the views take without their objects.
	memory int64
}

func newIndex(account *memory.Account) *index {
	return &index{account: account, byResource: map[schema.GroupResource]map[string][]*view{}}
}

func memoryOf(scope *selector.Selector) int64 {
	const perView, perSelectorByte = 2 << 10, 16
	return int64(perView + perSelectorByte*(len(scope.Scope().Labels)+len(scope.Scope().Fields)))
}

func (x *index) find(scope *selector.Selector, metadata bool) *view {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.lookUp(scope, metadata)
}

func (x *index) lookUp(scope *selector.Selector, metadata bool) *view {
	for _, v := range x.byResource[scope.GVR().GroupResource()][scope.Exact(selector.NameField)] {
		if v.is(scope, metadata) {
			return v
		}
	}
	return nil
}

func (x *index) obtain(scope *selector.Selector, metadata bool, create func() *view) *view {
	x.mu.Lock()
	defer x.mu.Unlock()
	if v := x.lookUp(scope, metadata); v != nil {
		return v
	}
	v, resource, name := create(), scope.GVR().GroupResource(), scope.Exact(selector.NameField)
	if x.byResource[resource] == nil {
		x.byResource[resource] = map[string][]*view{}
	}
	x.byResource[resource][name] = append(x.byResource[resource][name], v)
	x.memory += memoryOf(scope)
	x.account.Add(memoryOf(scope))
	return v
}

func (x *index) remove(v *view) {
	x.mu.Lock()
	defer x.mu.Unlock()
	resource, name := v.scope.GVR().GroupResource(), v.scope.Exact(selector.NameField)
	byName := x.byResource[resource]
	byName[name] = slices.DeleteFunc(byName[name], func(other *view) bool { return other == v })
	if len(byName[name]) == 0 {
		delete(byName, name)
	}
	if len(byName) == 0 {
		delete(x.byResource, resource)
	}
	x.memory -= memoryOf(v.scope)
	x.account.Add(-memoryOf(v.scope))
}

// hasRoomFor keeps the views themselves within half of the memory that their objects share with them. Long selectors get half of that.
func (x *index) hasRoomFor(scope *selector.Selector) bool {
	limit := x.account.Limit / 2
	if bulky(scope) {
		limit /= 2
	}
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.memory+memoryOf(scope) <= limit
}

func bulky(scope *selector.Selector) bool { return memoryOf(scope) > 16<<10 }

// near returns the views, in any version of the resource, that could contain a scope.
func (x *index) near(scope *selector.Selector) []*view {
	x.mu.RLock()
	defer x.mu.RUnlock()
	byName := x.byResource[scope.GVR().GroupResource()]
	if name := scope.Exact(selector.NameField); name != "" {
		return slices.Concat(byName[""], byName[name])
	}
	return slices.Clone(byName[""])
}

// overlapping returns the views that may share an object with a scope. With anyVersion, that is in any version of the resource.
func (x *index) overlapping(scope *selector.Selector, anyVersion bool) []*view {
	var views []*view
	if scope.Exact(selector.NameField) != "" {
		views = x.near(scope)
	} else {
		views = x.of(scope.GVR().GroupResource())
	}
	return slices.DeleteFunc(views, func(v *view) bool {
		if anyVersion {
			return !v.scope.Overlaps(scope.InVersion(v.scope.GVR().Version))
		}
		return !v.scope.Overlaps(scope)
	})
}

func (x *index) of(resource schema.GroupResource) (views []*view) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for _, named := range x.byResource[resource] {
		views = append(views, named...)
	}
	return views
}

func (x *index) all() (views []*view) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for _, byName := range x.byResource {
		for _, named := range byName {
			views = append(views, named...)
		}
	}
	return views
}
