package selector

import (
	"fmt"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Object is what a Matcher looks at. Other fields than these are read from the JSON.
type Object struct {
	Namespace, Name, Node string
	Labels                labels.Set
	JSON                  []byte
}

// Matcher is a selector bound to the description of its resource.
type Matcher struct {
	namespace string
	labels    labels.Requirements
	terms     []fieldTerm
	readsJSON bool
}

type fieldTerm struct {
	read   func(*Object) string
	value  string
	negate bool
}

// Bind fails if the scope does not fit the resource.
func (s *Selector) Bind(resource *protocol.Resource) (*Matcher, error) {
	if s.scope.Namespace != "" && !resource.Namespaced {
		return nil, fmt.Errorf("%s have no namespaces", s.scope.Resource)
	}
	m := &Matcher{namespace: s.scope.Namespace, labels: s.labels}
	for _, r := range s.fields {
		read := fieldReader(resource, r.Field)
		if read == nil {
			return nil, fmt.Errorf("field label not supported: %s", r.Field)
		}
		m.readsJSON = m.readsJSON || r.Field != NameField && r.Field != NamespaceField && r.Field != NodeField
		m.terms = append(m.terms, fieldTerm{read, r.Value, r.Operator == selection.NotEquals})
	}
	return m, nil
}

// Matches says whether the object is in the scope.
func (m *Matcher) Matches(o *Object) bool { return m.MatchesLabels(o.Labels) && m.MatchesFields(o) }

// ReadsJSON says whether MatchesFields looks at an Object's JSON.
func (m *Matcher) ReadsJSON() bool { return m.readsJSON }

// MatchesLabels is the half of Matches that looks at labels.
func (m *Matcher) MatchesLabels(has labels.Labels) bool {
	for i := range m.labels {
		if !m.labels[i].Matches(has) {
			return false
		}
	}
	return true
}

// MatchesFields is the other half.
func (m *Matcher) MatchesFields(o *Object) bool {
	if m.namespace != "" && m.namespace != o.Namespace {
		return false
	}
	for _, t := range m.terms {
		if (t.read(o) == t.value) == t.negate {
			return false
		}
	}
	return true
}

func fieldReader(resource *protocol.Resource, name string) func(*Object) string {
	if name == NameField {
		return func(o *Object) string { return o.Name }
	}
	i := slices.IndexFunc(resource.Fields, func(f protocol.Field) bool { return f.Name == name })
	switch {
	case i < 0:
		return nil
	case name == NamespaceField:
		return func(o *Object) string { return o.Namespace }
	case name == NodeField:
		return func(o *Object) string { return o.Node }
	}
	field := resource.Fields[i]
	paths := make([]string, len(field.Paths))
	for i, dotted := range field.Paths {
		steps := strings.Split(dotted, ".")
		for j := range steps {
			steps[j] = gjson.Escape(steps[j])
		}
		paths[i] = strings.Join(steps, ".")
	}
	return func(o *Object) string {
		for _, path := range paths {
			if value := gjson.GetBytes(o.JSON, path).String(); value != "" {
				return value
			}
		}
		return field.Default
	}
}
