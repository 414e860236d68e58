package dynamiccontroller

import (
	"cmp"
	"maps"
	"slices"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
)

// All listeners are told when so many events, or bytes of replaced objects, have been postponed.
const maxPostponed, maxPostponedBytes = 4096, 32 << 20

// postponed has the latest events, from the first of a confined object on. One that changes only other sites' endpoints gives a
// node nothing but a new version, so it waits until the node is told something else. Then one patch for each object covers all.
// A view's position never passes an object's version without that patch, so every replica can catch the view up.
type postponed struct {
	// first is the number of events[0].
	first  int
	events []*event
	bytes  int
}

func (p *postponed) end() int { return p.first + len(p.events) }

func (p *postponed) full() bool { return len(p.events) >= maxPostponed || p.bytes >= maxPostponedBytes }

// net returns a group's events from a number on, with those of one object joined, in the order of their versions.
func (p *postponed) net(from int, g *group) []*event {
	byKey := map[string]*event{}
	for _, e := range p.events[from-p.first:] {
		if e.effectOn(g.matcher) == unaffected {
			continue
		}
		key := cmp.Or(e.new, e.old).key
		if earlier := byKey[key]; earlier != nil {
			e = &event{old: earlier.old, new: e.new, version: e.version}
		}
		byKey[key] = e
	}
	return slices.SortedFunc(maps.Values(byKey), func(a, b *event) int { return cmp.Compare(a.version, b.version) })
}

// fanOutBySite tells the listeners for whom an event is news.
func (all *listeners) fanOutBySite(e *event, deliver func(exchange.Delivery)) {
	all.postponed.events = append(all.postponed.events, e)
	all.postponed.bytes += e.old.heldBytes()
	var due []*SelectorListener
	waits := map[viewpoint]bool{}
	all.apply(e, func(g *group, _ effect) {
		for l := range g.members.All {
			v := e.viewpointOf(l)
			if _, compared := waits[v]; !compared {
				waits[v] = e.canWait(v)
			}
			if !waits[v] {
				due = append(due, l)
			}
		}
	})
	all.flush(due, deliver)
	if all.postponed.full() {
		all.flushAll(deliver)
	}
}

// flush sends listeners what has been postponed for them. It must come before any frame that moves their position.
func (all *listeners) flush(due []*SelectorListener, deliver func(exchange.Delivery)) {
	type cohort struct {
		group *group
		from  int
	}
	cohorts := map[cohort][]*SelectorListener{}
	for _, l := range due {
		if l.untold < all.postponed.end() {
			c := cohort{all.groupOf(l), l.untold}
			cohorts[c] = append(cohorts[c], l)
			l.untold = all.postponed.end()
		}
	}
	for c, members := range cohorts {
		for _, e := range all.postponed.net(c.from, c.group) {
			tellBySite(e, c.group, members, deliver)
		}
	}
}

func (all *listeners) flushAll(deliver func(exchange.Delivery)) {
	if len(all.postponed.events) == 0 {
		return
	}
	for _, g := range all.groups {
		all.flush(slices.Collect(g.members.All), deliver)
	}
	all.postponed = postponed{first: all.postponed.end()}
}

// tellBySite makes one frame for each viewpoint.
func tellBySite(e *event, g *group, members []*SelectorListener, deliver func(exchange.Delivery)) {
	audiences := map[viewpoint][]*SelectorListener{}
	for _, l := range members {
		v := e.viewpointOf(l)
		audiences[v] = append(audiences[v], l)
	}
	f := e.effectOn(g.matcher)
	for v, audience := range audiences {
		seen := e.seenFrom(v)
		by := seen.shift(g.form, f).Minus(e.shift(g.form, f))
		for _, l := range audience {
			l.siteShift = l.siteShift.Plus(by)
		}
		deliver(exchange.Delivery{To: addressesOf(audience), Frame: seen.frame(g.form, f)})
	}
}
