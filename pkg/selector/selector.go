// Package selector decides which objects a scope selects, and whether one scope
// lies inside another.
package selector

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// The field selectors that the relay treats specially.
const (
	NameField      = "metadata.name"
	NamespaceField = "metadata.namespace"
	NodeField      = "spec.nodeName"
)

// Selector is a parsed scope. It is immutable.
type Selector struct {
	scope  protocol.Scope
	labels labels.Requirements
	fields fields.Requirements
	// labels are in the order of their keys, and labelTerms has their spellings in order. Comparing two long selectors rests on that.
	labelTerms []string
}

// Parse parses a scope. For a malformed selector, its error is that of the apiserver.
func Parse(scope protocol.Scope) (*Selector, error) {
	// These become steps of a path, and "*" means more to an authorizer than to a list.
	for _, step := range []string{scope.Group, scope.Version, scope.Resource, scope.Namespace} {
		if step == "." || step == ".." || strings.ContainsAny(step, "/%*") {
			return nil, fmt.Errorf("%q is not a name in the API", step)
		}
	}
	if scope.Version == "" || scope.Resource == "" {
		return nil, errors.New("a scope needs a version and a resource")
	}
	byLabel, err := labels.Parse(scope.Labels)
	if err != nil {
		return nil, err
	}
	byField, err := fields.ParseSelector(scope.Fields)
	if err != nil {
		return nil, err
	}
	s := &Selector{scope: scope, fields: byField.Requirements()}
	s.labels, _ = byLabel.Requirements()
	for _, r := range s.labels {
		s.labelTerms = append(s.labelTerms, r.String())
	}
	slices.Sort(s.labelTerms)
	slices.SortFunc(s.fields, compareFields)
	s.fields = slices.Compact(s.fields)
	terms := make([]fields.Selector, len(s.fields))
	for i, r := range s.fields {
		terms[i] = fields.OneTermEqualSelector(r.Field, r.Value)
		if r.Operator == selection.NotEquals {
			terms[i] = fields.OneTermNotEqualSelector(r.Field, r.Value)
		}
	}
	s.scope.Labels, s.scope.Fields = byLabel.String(), fields.AndSelectors(terms...).String()
	return s, nil
}

func compareFields(a, b fields.Requirement) int {
	return cmp.Or(cmp.Compare(a.Field, b.Field), cmp.Compare(a.Operator, b.Operator), cmp.Compare(a.Value, b.Value))
}

// Scope returns the scope with its terms in a fixed order and spelling.
func (s *Selector) Scope() protocol.Scope { return s.scope }

// GVR returns the scope's resource.
func (s *Selector) GVR() schema.GroupVersionResource {
	return schema.GroupVersionResource{Group: s.scope.Group, Version: s.scope.Version, Resource: s.scope.Resource}
}

// Exact returns the one value that the scope allows a field, or "" if it allows more.
func (s *Selector) Exact(field string) string {
	if field == NamespaceField && s.scope.Namespace != "" {
		return s.scope.Namespace
	}
	// Within a field, "!=" sorts before "=".
	i, _ := slices.BinarySearchFunc(s.fields, fields.Requirement{Field: field, Operator: selection.Equals}, compareFields)
	if i < len(s.fields) && s.fields[i].Field == field {
		return s.fields[i].Value
	}
	return ""
}

// ExactLabel returns a label that every selected object has, if there is one.
func (s *Selector) ExactLabel() (key, value string, ok bool) {
	for _, r := range s.labels {
		if values := r.ValuesUnsorted(); isOneOf(r) && len(values) == 1 {
			return r.Key(), values[0], true
		}
	}
	return "", "", false
}

// Widen returns the scope without selectors, in its own namespace or in all.
func (s *Selector) Widen(keepNamespace bool) *Selector {
	wide := &Selector{scope: protocol.Scope{Group: s.scope.Group, Version: s.scope.Version, Resource: s.scope.Resource}}
	if keepNamespace {
		wide.scope.Namespace = s.scope.Namespace
	}
	return wide
}

// InVersion returns the same scope in another version of its resource.
func (s *Selector) InVersion(version string) *Selector {
	other := *s
	other.scope.Version = version
	return &other
}

// Unfiltered returns the scope with no selector but for a name.
func (s *Selector) Unfiltered() *Selector {
	plain := s.Widen(true)
	if name := s.Exact(NameField); name != "" {
		byName := fields.OneTermEqualSelector(NameField, name)
		plain.scope.Fields, plain.fields = byName.String(), byName.Requirements()
	}
	return plain
}

// Beyond returns a selector that, among the objects of outer, selects those of s. It has only the terms that outer does not imply.
func (s *Selector) Beyond(outer *Selector) *Selector {
	rest := *s
	rest.fields = slices.DeleteFunc(slices.Clone(s.fields), outer.impliesField)
	rest.labels = slices.DeleteFunc(slices.Clone(s.labels), outer.impliesLabel)
	return &rest
}

// ReadableWith says whether someone with these verbs can learn all that is in the scope.
func (s *Selector) ReadableWith(verbs []string) bool {
	return slices.Contains(verbs, "list") || slices.Contains(verbs, "watch") || slices.Contains(verbs, "get") && s.Exact(NameField) != ""
}

// Path returns the API path of the scope's collection, without the selectors.
func (s *Selector) Path() string {
	root := path.Join("/apis", s.scope.Group, s.scope.Version)
	if s.scope.Group == "" {
		root = path.Join("/api", s.scope.Version)
	}
	if s.scope.Namespace != "" {
		root = path.Join(root, "namespaces", s.scope.Namespace)
	}
	return path.Join(root, s.scope.Resource)
}

// Query returns the selectors as query parameters.
func (s *Selector) Query() url.Values {
	query := url.Values{}
	if s.scope.Labels != "" {
		query.Set("labelSelector", s.scope.Labels)
	}
	if s.scope.Fields != "" {
		query.Set("fieldSelector", s.scope.Fields)
	}
	return query
}

// String returns the URI that lists the scope.
func (s *Selector) String() string {
	return (&url.URL{Path: s.Path(), RawQuery: s.Query().Encode()}).String()
}
