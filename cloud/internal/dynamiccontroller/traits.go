package dynamiccontroller

import (
	"iter"

	"github.com/metarelay/metarelay/cloud/internal/smallset"
	"github.com/metarelay/metarelay/pkg/selector"
)

// trait is something that an object has and that a scope may demand. The zero trait is every object's.
// Scopes are indexed by one, so that an object is matched only against those that may select it.
type trait struct{ namespace, name, node, label, value string }

// demanded picks the trait that the fewest objects are likely to have.
func demanded(s *selector.Selector) trait {
	namespace := s.Exact(selector.NamespaceField)
	if node := s.Exact(selector.NodeField); node != "" {
		return trait{node: node}
	}
	if name := s.Exact(selector.NameField); name != "" {
		return trait{namespace: namespace, name: name}
	}
	label, value, _ := s.ExactLabel()
	return trait{namespace: namespace, label: label, value: value}
}

// visitTraits visits each once.
func visitTraits(e *entry, visit func(trait)) {
	if e == nil {
		return
	}
	if e.node != "" {
		visit(trait{node: e.node})
	}
	own, name := e.names()
	visitIn := func(namespace string) {
		visit(trait{namespace: namespace})
		visit(trait{namespace: namespace, name: name})
		for label, value := range e.labels.All() {
			visit(trait{namespace: namespace, label: label, value: value})
		}
	}
	visitIn("")
	if own != "" {
		visitIn(own)
	}
}

// setIndex maps keys to sets, and keeps no empty set.
type setIndex[K comparable, V any] map[K]smallset.Set[V]

func (x setIndex[K, V]) add(key K, value *V) {
	set := x[key]
	set.Add(value)
	x[key] = set
}

func (x setIndex[K, V]) remove(key K, value *V) {
	set := x[key]
	set.Remove(value)
	if set.Empty() {
		delete(x, key)
	} else {
		x[key] = set
	}
}

func (x setIndex[K, V]) has(key K, value *V) bool {
	set := x[key]
	return set.Has(value)
}

func (x setIndex[K, V]) of(key K) iter.Seq[*V] {
	return func(yield func(*V) bool) {
		set := x[key]
		set.All(yield)
	}
}
