package discovery

import (
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
)

// The resources whose objects discovery follows.
var (
	definitions = schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}
	apiServices = schema.GroupResource{Group: "apiregistration.k8s.io", Resource: "apiservices"}
)

// Follows says whether a write to a resource may change discovery.
func Follows(resource schema.GroupResource) bool {
	return resource == definitions || resource == apiServices
}

type effect int

const (
	unknown effect = iota
	// servesResource is a CRD's: the resource is served in exactly these versions.
	servesResource
	// listsVersion and unlistsVersion are an APIService's. Its resources come when its server has answered.
	listsVersion
	unlistsVersion
)

// Change is what a write will do to discovery. The zero value may do anything.
type Change struct {
	effect effect
	group  string
	// name is the resource or the version.
	name     string
	versions []string
}

// Write is one that has succeeded, to a resource that discovery Follows.
type Write struct {
	Resource schema.GroupResource
	// Name is empty for a creation, and for a collection.
	Name    string
	Deletes bool
	// Answer is the apiserver's, in any format.
	Answer []byte
}

// Change returns as much as the write tells.
func (w Write) Change() Change {
	var written object
	if w.Deletes {
		written.name, written.deleted = w.Name, true
	} else {
		written = readObject(w.Answer)
	}
	// A CRD is named RESOURCE.GROUP, and an APIService VERSION.GROUP.
	var c Change
	c.name, c.group, _ = strings.Cut(written.name, ".")
	switch {
	case c.group == "":
	case w.Resource == apiServices && written.deleted:
		c.effect = unlistsVersion
	case w.Resource == apiServices:
		c.effect = listsVersion
	case written.deleted:
		c.effect = servesResource
	case written.hasVersions && !written.refused:
		c.effect, c.versions = servesResource, written.served
	}
	return c
}

func (c Change) supersedes(earlier Change) bool {
	return c.group == earlier.group && c.name == earlier.name
}

func (c Change) shownIn(all *documents) bool {
	switch c.effect {
	case servesResource:
		resource, want := schema.GroupResource{Group: c.group, Resource: c.name}, sets.New(c.versions...)
		return want.Equal(sets.New(all.serving(resource)...)) && want.Equal(sets.New(all.servingAggregated(resource)...))
	case listsVersion:
		return slices.Contains(all.versionsOf(c.group), c.name)
	case unlistsVersion:
		return !slices.Contains(all.versionsOf(c.group), c.name)
	case unknown:
	}
	return true
}
