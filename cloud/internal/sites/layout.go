package sites

import (
	"slices"

	"github.com/metarelay/metarelay/internal/record"
)

// layout sorts the nodes into sites, by each label that has been asked for and that some node has.
type layout struct {
	labels map[string]record.Labels
	// sites has them by label and value.
	sites map[string]map[string]*Site
}

func newLayout(labels map[string]record.Labels) *layout {
	return &layout{labels: labels, sites: map[string]map[string]*Site{}}
}

// siteOf returns nil for a node that lacks the label.
func (l *layout) siteOf(node, label string) *Site {
	value, labelled := l.labels[node].Lookup(label)
	if !labelled {
		return nil
	}
	if l.sites[label] == nil {
		l.sites[label] = l.divide(label)
	}
	return l.sites[label][value]
}

func (l *layout) divide(label string) map[string]*Site {
	members := map[string][]string{}
	for node, labels := range l.labels {
		if value, labelled := labels.Lookup(label); labelled {
			members[value] = append(members[value], node)
		}
	}
	sites := make(map[string]*Site, len(members))
	for value, nodes := range members {
		sites[value] = newSite(nodes)
	}
	return sites
}

// relabel takes a node without labels for one that is gone.
func (l *layout) relabel(node string, labels record.Labels) {
	for label, sites := range l.sites {
		before, was := l.labels[node].Lookup(label)
		after, is := labels.Lookup(label)
		if was == is && before == after {
			continue
		}
		if was {
			leave(sites, before, node)
		}
		if is {
			join(sites, after, node)
		}
		if len(sites) == 0 {
			delete(l.sites, label)
		}
	}
	l.labels[node] = labels
	if labels == "" {
		delete(l.labels, node)
	}
}

func leave(sites map[string]*Site, value, node string) {
	others := slices.DeleteFunc(slices.Clone(sites[value].nodes), func(name string) bool { return name == node })
	delete(sites, value)
	if len(others) > 0 {
		sites[value] = newSite(others)
	}
}

func join(sites map[string]*Site, value, node string) {
	var others []string
	if site := sites[value]; site != nil {
		others = site.nodes
	}
	sites[value] = newSite(slices.Concat(others, []string{node}))
}
