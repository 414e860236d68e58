package dynamiccontroller

import (
	"maps"
	"sync"
	"sync/atomic"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/selector"
)

// objects is a resource's state at the handler's version. Only the handler's goroutine changes it.
type objects struct {
	byNamespace, byNode setIndex[string, entry]
	// bytes is the size of all the objects' JSON, kept or not.
	bytes atomic.Int64

	// mu is for other goroutines, which may look into byKey and byNode.
	mu    sync.RWMutex
	byKey map[string]*entry
}

func newObjects() *objects {
	return &objects{byKey: map[string]*entry{}, byNamespace: setIndex[string, entry]{}, byNode: setIndex[string, entry]{}}
}

// replace swaps an entry for its successor. Either may be nil.
func (o *objects) replace(old, next *entry) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if old != nil {
		namespace, _ := old.names()
		delete(o.byKey, old.key)
		o.byNamespace.remove(namespace, old)
		o.byNode.remove(old.node, old)
		o.bytes.Add(-int64(old.sizes[wholeObjects]))
	}
	if next == nil {
		return
	}
	o.byKey[next.key] = next
	o.bytes.Add(int64(next.sizes[wholeObjects]))
	if namespace, _ := next.names(); namespace != "" {
		o.byNamespace.add(namespace, next)
	}
	if next.node != "" {
		o.byNode.add(next.node, next)
	}
}

// find may be called from any goroutine.
func (o *objects) find(key string) *entry {
	o.mu.RLock()
	defer o.mu.RUnlock()
	return o.byKey[key]
}

// anyOn may be called from any goroutine.
func (o *objects) anyOn(node string, fits func(*entry) bool) bool {
	o.mu.RLock()
	defer o.mu.RUnlock()
	for e := range o.byNode.of(node) {
		if fits(e) {
			return true
		}
	}
	return false
}

func (o *objects) selected(s *selector.Selector, m *selector.Matcher) []*entry {
	namespace, name, node := s.Exact(selector.NamespaceField), s.Exact(selector.NameField), s.Exact(selector.NodeField)
	candidates := maps.Values(o.byKey)
	switch {
	case name != "" && (namespace != "" || len(o.byNamespace) == 0):
		candidates = func(yield func(*entry) bool) { yield(o.byKey[record.Key(namespace, name)]) }
	case node != "":
		candidates = o.byNode.of(node)
	case namespace != "":
		candidates = o.byNamespace.of(namespace)
	}
	var selected []*entry
	for e := range candidates {
		if e.in(m) {
			selected = append(selected, e)
		}
	}
	return selected
}
