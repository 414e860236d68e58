package dynamiccontroller

import (
	"maps"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/selector"
)

// objects is a resource's state at the handler's version. The informer's cache
// holds the same records, but runs ahead.
type objects struct {
	byKey               map[string]*record.Record
	byNamespace, byNode setIndex[string, *record.Record]
}

func newObjects() objects {
	return objects{map[string]*record.Record{}, setIndex[string, *record.Record]{}, setIndex[string, *record.Record]{}}
}

// replace swaps a record for its successor. Either may be nil.
func (o objects) replace(old, next *record.Record) {
	if old != nil {
		delete(o.byKey, old.Key)
		o.byNamespace.remove(old.Namespace, old)
		o.byNode.remove(old.Node, old)
	}
	if next == nil {
		return
	}
	o.byKey[next.Key] = next
	if next.Namespace != "" {
		o.byNamespace.add(next.Namespace, next)
	}
	if next.Node != "" {
		o.byNode.add(next.Node, next)
	}
}

func (o objects) selected(s *selector.Selector, m *selector.Matcher) []*record.Record {
	namespace, name, node := s.Exact(selector.NamespaceField), s.Exact(selector.NameField), s.Exact(selector.NodeField)
	candidates := maps.Values(o.byKey)
	switch {
	case name != "" && (namespace != "" || len(o.byNamespace) == 0):
		candidates = func(yield func(*record.Record) bool) { yield(o.byKey[record.Key(namespace, name)]) }
	case node != "":
		candidates = maps.Keys(o.byNode[node])
	case namespace != "":
		candidates = maps.Keys(o.byNamespace[namespace])
	}
	var selected []*record.Record
	for r := range candidates {
		if r.In(m) {
			selected = append(selected, r)
		}
	}
	return selected
}

// setIndex maps keys to sets, and keeps no empty set.
type setIndex[K, V comparable] map[K]map[V]struct{}

func (x setIndex[K, V]) add(key K, value V) {
	if x[key] == nil {
		x[key] = map[V]struct{}{}
	}
	x[key][value] = struct{}{}
}

func (x setIndex[K, V]) remove(key K, value V) {
	if delete(x[key], value); len(x[key]) == 0 {
		delete(x, key)
	}
}
