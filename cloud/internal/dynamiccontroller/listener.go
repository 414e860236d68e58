package dynamiccontroller

import (
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/smallset"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// SelectorListener is the cloud's end of one view of one node.
type SelectorListener struct {
	stream   *exchange.Stream
	selector *selector.Selector
	matcher  *selector.Matcher
	form     form
	want     *want
	// once says that the node only wants to catch up.
	once bool
	// siblings says that a pod may be told by how it differs from another.
	siblings     bool
	subscribedAt position

	// Owned by the handler's goroutine.
	// siteShift is what the endpoints of the node's site add to its group's digest.
	siteShift protocol.Digest
	// untold is the number of the first postponed event that the node may lack.
	untold int
}

type groupKey struct {
	scope protocol.Scope
	form  form
}

func (l *SelectorListener) groupKey() groupKey { return groupKey{l.selector.Scope(), l.form} }

// group is the listeners with one scope and form. An event is matched once per group.
type group struct {
	matcher *selector.Matcher
	members smallset.Set[SelectorListener]
	form    form
	digest  protocol.Digest
	// seen is the number of the last event matched, which may find a group under several traits.
	seen uint64
}

// listeners are the live ones of a handler.
type listeners struct {
	groups    map[groupKey]*group
	byTrait   setIndex[trait, group]
	bySession setIndex[uint64, SelectorListener]
	events    uint64
	postponed postponed
}

func newListeners() *listeners {
	return &listeners{groups: map[groupKey]*group{}, byTrait: setIndex[trait, group]{}, bySession: setIndex[uint64, SelectorListener]{}}
}

// add takes the digest of the listener's own view.
func (all *listeners) add(l *SelectorListener, digest protocol.Digest) {
	g := all.groups[l.groupKey()]
	if g == nil {
		g = &group{matcher: l.matcher, form: l.form, digest: digest.Minus(l.siteShift)}
		all.groups[l.groupKey()] = g
		all.byTrait.add(demanded(l.selector), g)
	}
	g.members.Add(l)
	l.untold = all.postponed.end()
	all.bySession.add(l.stream.Session, l)
}

// groupOf returns nil for a listener that is not live.
func (all *listeners) groupOf(l *SelectorListener) *group {
	if !all.bySession.has(l.stream.Session, l) {
		return nil
	}
	return all.groups[l.groupKey()]
}

func (all *listeners) remove(l *SelectorListener) {
	g := all.groups[l.groupKey()]
	all.bySession.remove(l.stream.Session, l)
	g.members.Remove(l)
	if g.members.Empty() {
		delete(all.groups, l.groupKey())
		all.byTrait.remove(demanded(l.selector), g)
	}
}

func (all *listeners) everyone() []exchange.Address {
	var audience []exchange.Address
	for _, g := range all.groups {
		audience = g.appendTo(audience)
	}
	return audience
}

// of returns the listeners of one session that a change within a scope may concern.
func (all *listeners) of(session uint64, scope *selector.Selector) (audience []*SelectorListener) {
	for l := range all.bySession.of(session) {
		if l.selector.Overlaps(scope) {
			audience = append(audience, l)
		}
	}
	return audience
}

func addressesOf(audience []*SelectorListener) []exchange.Address {
	addresses := make([]exchange.Address, len(audience))
	for i, l := range audience {
		addresses[i] = l.stream.Address
	}
	return addresses
}

func (g *group) appendTo(audience []exchange.Address) []exchange.Address {
	for l := range g.members.All {
		audience = append(audience, l.stream.Address)
	}
	return audience
}

// apply moves the digest of each group that an event affects, and visits it.
func (all *listeners) apply(e *event, visit func(*group, effect)) {
	all.events++
	match := func(t trait) {
		for g := range all.byTrait.of(t) {
			if g.seen == all.events {
				continue
			}
			g.seen = all.events
			if f := e.effectOn(g.matcher); f != unaffected {
				g.digest = g.digest.Plus(e.shift(g.form, f))
				visit(g, f)
			}
		}
	}
	visitTraits(e.old, match)
	visitTraits(e.new, match)
}

// fanOut sends one message for each effect that the event has on anybody.
func (all *listeners) fanOut(e *event, present *objects, deliver func(exchange.Delivery)) {
	if e.old.split() != nil || e.new.split() != nil || len(all.postponed.events) > 0 {
		all.fanOutBySite(e, deliver)
		return
	}
	var audiences [forms][effects][]exchange.Address
	var bySibling []told
	all.apply(e, func(g *group, f effect) {
		for l := range g.members.All {
			audiences[g.form][f] = append(audiences[g.form][f], l.stream.Address)
			if l.siblings {
				bySibling = append(bySibling, told{l, f})
			}
		}
	})
	if len(bySibling) == 1 {
		tellBySibling(e, bySibling[0], present, &audiences[wholeObjects], deliver)
	}
	for in := range forms {
		for f, audience := range audiences[in] {
			if len(audience) > 0 {
				deliver(exchange.Delivery{To: audience, Frame: e.frame(in, effect(f))})
			}
		}
	}
}
