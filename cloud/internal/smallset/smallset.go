// Package smallset has a set for where most have one or two members. A fleet has a hundred of those for each node, and a map takes 200 bytes.
package smallset

import "slices"

// Set holds pointers that are not nil. Its zero value is empty.
type Set[T any] struct {
	few  [2]*T
	more map[*T]struct{}
}

// Has says whether it has a member.
func (s *Set[T]) Has(member *T) bool {
	_, found := s.more[member]
	return found || slices.Contains(s.few[:], member)
}

// Add does nothing if it has the member.
func (s *Set[T]) Add(member *T) {
	switch free := slices.Index(s.few[:], nil); {
	case s.Has(member):
	case free >= 0:
		s.few[free] = member
	case s.more == nil:
		s.more = map[*T]struct{}{member: {}}
	default:
		s.more[member] = struct{}{}
	}
}

// Remove does nothing if it lacks the member.
func (s *Set[T]) Remove(member *T) {
	if i := slices.Index(s.few[:], member); i >= 0 {
		s.few[i] = nil
	}
	delete(s.more, member)
}

// Empty says whether it is.
func (s *Set[T]) Empty() bool { return s.few == [2]*T{} && len(s.more) == 0 }

// All yields the members in no order. They may be removed meanwhile.
func (s *Set[T]) All(yield func(*T) bool) {
	for i := range s.few {
		if s.few[i] != nil && !yield(s.few[i]) {
			return
		}
	}
	for member := range s.more {
		if !yield(member) {
			return
		}
	}
}
