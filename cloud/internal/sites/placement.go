package sites

import (
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// smallSite is the size up to which a placement has a site's nodes in its own index.
const smallSite = 16

// placement is the sites that have endpoints in one object, as they were at one moment.
type placement struct {
	small map[string]*Site
	large []*Site
	// digest is the same on every replica that knows the same sites.
	digest protocol.Digest
}

// place takes sites that may repeat.
func place(sites []*Site) placement {
	p := placement{small: map[string]*Site{}, digest: digestOf(sites)}
	for site := range sets.New(sites...) {
		if len(site.nodes) > smallSite {
			p.large = append(p.large, site)
			continue
		}
		for _, node := range site.nodes {
			p.small[node] = site
		}
	}
	return p
}

func digestOf(sites []*Site) (sum protocol.Digest) {
	for site := range sets.New(sites...) {
		sum = sum.Plus(site.digest)
	}
	return sum
}

func (p placement) siteOf(node string) *Site {
	for _, site := range p.large {
		if site.has(node) {
			return site
		}
	}
	return p.small[node]
}
