package sites

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	corev1 "k8s.io/api/core/v1"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Split is one version of a confined object, taken apart so that each site's text is quickly made. It never changes.
type Split struct {
	kind Kind
	// shell is the object with no endpoints.
	shell object
	// An EndpointSlice has one subset, with only addresses.
	subsets []subset
	// nodes are those of the endpoints, each once.
	nodes     []string
	placement placement
	// common is the digest of the shell, less what every write changes.
	common protocol.Digest
	size   int
}

type subset struct {
	shell               object
	addresses, notReady []endpoint
}

type endpoint struct{ node, json string }

func parse(kind Kind, json []byte) *Split {
	s := &Split{kind: kind, shell: objectOf(string(json)), size: len(json)}
	// kubectl apply keeps a copy of all endpoints there.
	s.shell = s.shell.with("metadata", withoutAnnotations(s.shell.get("metadata"), corev1.LastAppliedConfigAnnotation).String())
	if kind == EndpointSlices {
		s.subsets = []subset{{addresses: s.endpointsOf(s.shell.get("endpoints"))}}
	} else {
		for _, each := range gjson.Parse(s.shell.get("subsets")).Array() {
			shell := objectOf(each.Raw)
			s.subsets = append(s.subsets, subset{shell, s.endpointsOf(shell.get("addresses")), s.endpointsOf(shell.get("notReadyAddresses"))})
		}
	}
	slices.Sort(s.nodes)
	s.nodes = slices.Compact(s.nodes)
	lasting := withoutAnnotations(s.shell.get("metadata"), corev1.EndpointsLastChangeTriggerTime, stampAnnotation).without("resourceVersion", "generation", "managedFields")
	s.common = protocol.DigestOf([]byte(s.shell.without("endpoints", "subsets").with("metadata", lasting.String()).String()))
	return s
}

// endpointsOf leaves out those that name no node, since they are in no site.
func (s *Split) endpointsOf(list string) (endpoints []endpoint) {
	for _, each := range gjson.Parse(list).Array() {
		if node := each.Get("nodeName").Str; node != "" {
			endpoints = append(endpoints, endpoint{node, each.Raw})
			s.nodes = append(s.nodes, node)
		}
	}
	return endpoints
}

func withoutAnnotations(metadata string, names ...string) object {
	members := objectOf(metadata)
	annotations := objectOf(members.get("annotations")).without(names...)
	if len(annotations) == 0 {
		return members.without("annotations")
	}
	return members.with("annotations", annotations.String())
}

// SiteOf returns nil for a node whose site has no endpoint in the object, and for every node if there is no Split.
func (s *Split) SiteOf(node string) *Site {
	if s == nil {
		return nil
	}
	return s.placement.siteOf(node)
}

// For returns the object with the endpoints of a site that SiteOf has returned. Empty lists are written as the apiserver writes them.
func (s *Split) For(site *Site) []byte {
	list := s.listFor(site)
	switch {
	case s.kind == Endpoints:
		return []byte(s.shell.with("subsets", list).String())
	case list == "":
		list = "null"
	}
	return []byte(s.shell.with("endpoints", list).String())
}

// listFor returns "" for an empty list.
func (s *Split) listFor(site *Site) string {
	if site == nil {
		return ""
	}
	if s.kind == EndpointSlices {
		return site.pick(s.subsets[0].addresses)
	}
	var subsets []string
	for _, each := range s.subsets {
		if addresses, notReady := site.pick(each.addresses), site.pick(each.notReady); addresses != "" || notReady != "" {
			subsets = append(subsets, each.shell.with("addresses", addresses).with("notReadyAddresses", notReady).String())
		}
	}
	return arrayOf(subsets)
}

func (s *Site) pick(endpoints []endpoint) string {
	var picked []string
	for _, e := range endpoints {
		if s.has(e.node) {
			picked = append(picked, e.json)
		}
	}
	return arrayOf(picked)
}

func arrayOf(elements []string) string {
	if len(elements) == 0 {
		return ""
	}
	return "[" + strings.Join(elements, ",") + "]"
}

// Alike says that a node which was in one site of s and is in another of next sees nothing new but the marks of a write, such as the version.
func (s *Split) Alike(site *Site, next *Split, nextSite *Site) bool {
	return s != nil && next != nil && s.common == next.common && s.listFor(site) == next.listFor(nextSite)
}

// Size is about the memory that it holds, and 0 for no Split.
func (s *Split) Size() int {
	if s == nil {
		return 0
	}
	const indexEntry = 48
	return s.size + indexEntry*(len(s.nodes)+len(s.placement.small))
}
