package selector

import (
	"slices"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// Contains says whether s selects every object that inner does, in every
// possible cluster. Where that is hard to tell, it says no.
func (s *Selector) Contains(inner *Selector) bool {
	if s.GVR() != inner.GVR() {
		return false
	}
	if s.scope.Namespace != "" && s.scope.Namespace != inner.Exact(NamespaceField) {
		return false
	}
	for _, r := range s.fields {
		if !inner.impliesField(r) {
			return false
		}
	}
	for _, r := range s.labels {
		if !slices.ContainsFunc(inner.labels, func(given labels.Requirement) bool { return impliesLabel(given, r) }) {
			return false
		}
	}
	return true
}

// Overlaps says whether the scopes may share an object. Where that is hard to tell, it says yes.
func (s *Selector) Overlaps(other *Selector) bool {
	differ := func(field string) bool {
		a, b := s.Exact(field), other.Exact(field)
		return a != "" && b != "" && a != b
	}
	return s.GVR() == other.GVR() && !differ(NamespaceField) && !differ(NameField)
}

func (s *Selector) impliesField(r fields.Requirement) bool {
	value := s.Exact(r.Field)
	return slices.Contains(s.fields, r) || value != "" && (value == r.Value) != (r.Operator == selection.NotEquals)
}

func impliesLabel(given, wanted labels.Requirement) bool {
	if given.Key() != wanted.Key() {
		return false
	}
	switch {
	case isOneOf(given):
		return !slices.ContainsFunc(given.ValuesUnsorted(), func(value string) bool {
			return !wanted.Matches(labels.Set{given.Key(): value})
		})
	case given.Operator() == selection.DoesNotExist:
		return wanted.Matches(labels.Set{})
	case isNoneOf(given):
		return isNoneOf(wanted) && given.Values().IsSuperset(wanted.Values())
	default: // exists, greater than, less than
		return wanted.Operator() == selection.Exists || given.Equal(wanted)
	}
}

func isOneOf(r labels.Requirement) bool {
	return r.Operator() == selection.In || r.Operator() == selection.Equals || r.Operator() == selection.DoubleEquals
}

func isNoneOf(r labels.Requirement) bool {
	return r.Operator() == selection.NotIn || r.Operator() == selection.NotEquals
}
