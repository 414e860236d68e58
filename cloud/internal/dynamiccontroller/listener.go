package dynamiccontroller

import (
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// SelectorListener is the cloud's end of one view of one node.
type SelectorListener struct {
	stream   *exchange.Stream
	selector *selector.Selector
	matcher  *selector.Matcher
	form     form
}

type groupKey struct {
	scope protocol.Scope
	form  form
}

func (l *SelectorListener) groupKey() groupKey { return groupKey{l.selector.Scope(), l.form} }

// group is the listeners with one scope and form. An event is matched once per group.
type group struct {
	matcher *selector.Matcher
	members map[*SelectorListener]struct{}
	form    form
	digest  protocol.Digest
	// seen is the number of the last event matched, which may find a group under several traits.
	seen uint64
}

// trait is something that an object has and that a scope may demand. The zero trait is every object's.
type trait struct{ namespace, name, node, label, value string }

// demanded picks the trait that the fewest objects are likely to have.
func demanded(s *selector.Selector) trait {
	namespace := s.Exact(selector.NamespaceField)
	if node := s.Exact(selector.NodeField); node != "" {
		return trait{node: node}
	}
	if name := s.Exact(selector.NameField); name != "" {
		return trait{namespace: namespace, name: name}
	}
	label, value, _ := s.ExactLabel()
	return trait{namespace: namespace, label: label, value: value}
}

// listeners indexes groups by trait, so that an event costs what its audience costs.
type listeners struct {
	groups    map[groupKey]*group
	byTrait   setIndex[trait, *group]
	bySession setIndex[uint64, *SelectorListener]
	events    uint64
}

func newListeners() *listeners {
	return &listeners{groups: map[groupKey]*group{}, byTrait: setIndex[trait, *group]{}, bySession: setIndex[uint64, *SelectorListener]{}}
}

func (all *listeners) add(l *SelectorListener, digest protocol.Digest) {
	g := all.groups[l.groupKey()]
	if g == nil {
		g = &group{matcher: l.matcher, form: l.form, members: map[*SelectorListener]struct{}{}, digest: digest}
		all.groups[l.groupKey()] = g
		all.byTrait.add(demanded(l.selector), g)
	}
	g.members[l] = struct{}{}
	all.bySession.add(l.stream.Session, l)
}

func (all *listeners) remove(l *SelectorListener) {
	g := all.groups[l.groupKey()]
	all.bySession.remove(l.stream.Session, l)
	if delete(g.members, l); len(g.members) == 0 {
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
func (all *listeners) of(session uint64, scope *selector.Selector) (audience []exchange.Address) {
	for l := range all.bySession[session] {
		if l.selector.Overlaps(scope) {
			audience = append(audience, l.stream.Address)
		}
	}
	return audience
}

func (g *group) appendTo(audience []exchange.Address) []exchange.Address {
	for l := range g.members {
		audience = append(audience, l.stream.Address)
	}
	return audience
}

// fanOut sends one message for each effect that the event has on anybody.
func (all *listeners) fanOut(e *event, deliver func(exchange.Delivery)) {
	var audiences [forms][effects][]exchange.Address
	all.events++
	visit := func(t trait) {
		for g := range all.byTrait[t] {
			if g.seen == all.events {
				continue
			}
			g.seen = all.events
			if f := e.effectOn(g.matcher); f != unaffected {
				g.digest = g.digest.Plus(e.in(g.form).shift(f))
				audiences[g.form][f] = g.appendTo(audiences[g.form][f])
			}
		}
	}
	visitTraits(e.old, visit)
	visitTraits(e.new, visit)
	for in := range forms {
		for f, audience := range audiences[in] {
			if len(audience) > 0 {
				deliver(exchange.Delivery{To: audience, Frame: e.in(in).frame(effect(f))})
			}
		}
	}
}

func visitTraits(r *record.Record, visit func(trait)) {
	if r == nil {
		return
	}
	if r.Node != "" {
		visit(trait{node: r.Node})
	}
	for _, namespace := range [...]string{"", r.Namespace} {
		visit(trait{namespace: namespace})
		visit(trait{namespace: namespace, name: r.Name})
		for label, value := range r.Labels {
			visit(trait{namespace: namespace, label: label, value: value})
		}
	}
}
