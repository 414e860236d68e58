package apiserver

import (
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/watch"
)

// selection is the part of a resource that a list or a watch is for. Without selectors it is all of it.
type selection struct {
	resource  *resource
	namespace string
	labels    labels.Selector
	fields    fields.Selector
}

func (c *call) selection() (s selection, err error) {
	query := c.r.URL.Query()
	s = selection{resource: c.resource, namespace: c.Namespace}
	if s.labels, err = labels.Parse(query.Get("labelSelector")); err != nil {
		return s, err
	}
	if s.fields, err = fields.ParseSelector(query.Get("fieldSelector")); err != nil {
		return s, err
	}
	for _, term := range s.fields.Requirements() {
		known := term.Field == "metadata.name" || term.Field == "metadata.namespace" && c.resource.namespaced || slices.Contains(c.resource.fields, term.Field)
		if !known {
			return s, apierrors.NewBadRequest("field label not supported: " + term.Field)
		}
	}
	return s, nil
}

func (s selection) has(o *object) bool {
	return o != nil && (s.namespace == "" || s.namespace == o.meta.Namespace) &&
		(s.labels == nil || s.labels.Matches(labels.Set(o.meta.Labels))) && (s.fields == nil || s.fields.Matches(o))
}

// event returns no object for a change outside the selection.
func (s selection) event(c change) (watch.EventType, *object) {
	switch was, is := s.has(c.old), s.has(c.new); {
	case was && is:
		return watch.Modified, c.new
	case is:
		return watch.Added, c.new
	case was:
		return watch.Deleted, c.old.at(c.version)
	}
	return "", nil
}
