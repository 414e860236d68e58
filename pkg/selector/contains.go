package selector

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
)

// Beyond so many terms on one key, or values in one term, only equal terms are recognised. That keeps the time linear.
const termsCompared, valuesCompared = 8, 128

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
	if s.scope.Labels == inner.scope.Labels {
		return true
	}
	for _, r := range s.labels {
		if !inner.impliesLabel(r) {
			return false
		}
	}
	return true
}

// Overlaps says whether the scopes may share an object. Where that is hard to tell, it says yes.
func (s *Selector) Overlaps(other *Selector) bool {
	differ := func(field string) bool {
		return s.excludes(field, other.Exact(field)) || other.excludes(field, s.Exact(field))
	}
	return s.GVR() == other.GVR() && !differ(NamespaceField) && !differ(NameField)
}

// excludes says that no selected object has a value in a field. It is false for "".
func (s *Selector) excludes(field, value string) bool {
	return value != "" && s.impliesField(fields.Requirement{Field: field, Operator: selection.NotEquals, Value: value})
}

func (s *Selector) impliesField(r fields.Requirement) bool {
	value := s.Exact(r.Field)
	_, spelled := slices.BinarySearchFunc(s.fields, r, compareFields)
	return spelled || value != "" && (value == r.Value) != (r.Operator == selection.NotEquals)
}

func (s *Selector) impliesLabel(wanted labels.Requirement) bool {
	if _, spelled := slices.BinarySearch(s.labelTerms, wanted.String()); spelled {
		return true
	}
	first, _ := slices.BinarySearchFunc(s.labels, wanted.Key(), func(r labels.Requirement, key string) int { return cmp.Compare(r.Key(), key) })
	for _, given := range s.labels[first:min(first+termsCompared, len(s.labels))] {
		if given.Key() == wanted.Key() && follows(wanted, given) {
			return true
		}
	}
	return false
}

// follows compares two terms on one key.
func follows(wanted, given labels.Requirement) bool {
	if len(given.ValuesUnsorted()) > valuesCompared {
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
