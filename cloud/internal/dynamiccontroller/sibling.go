package dynamiccontroller

import (
	"cmp"
	"slices"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// A pod is much like the others of its namespace on its node, and goes through the same states. So what is new
// to it can be copied from a sibling. No other namespace is looked at, as the size tells how alike the two are.
const (
	// siblingFrom is the size of a frame from which a sibling is looked for.
	siblingFrom = 256
	// siblingsTried counts the most recent ones, besides the one with the nearest name.
	siblingsTried = 2
)

func takesSiblings(request *protocol.Subscribe, scope *selector.Selector) bool {
	return request.Siblings && !request.Metadata && scope.GVR().GroupResource().String() == "pods" && scope.Exact(selector.NodeField) != ""
}

// told is a listener with what an event means to it.
type told struct {
	listener *SelectorListener
	effect   effect
}

// tellBySibling gives a listener a frame of its own, and takes it out of the audiences. It does not if
// other views of its node are among those, since they share one frame.
func tellBySibling(e *event, to told, all *objects, audiences *[effects][]exchange.Address, deliver func(exchange.Delivery)) {
	own := to.listener.stream.Address
	onSameNode := func(a exchange.Address) bool { return a.Session == own.Session && a != own }
	if to.effect == left || slices.ContainsFunc(audiences[to.effect], onSameNode) {
		return
	}
	usual := e.frame(wholeObjects, to.effect)
	if len(usual) < siblingFrom {
		return
	}
	if frame := patchBySibling(e, to, all); frame != nil && len(frame) < len(usual) {
		audiences[to.effect] = slices.DeleteFunc(audiences[to.effect], func(a exchange.Address) bool { return a == own })
		deliver(exchange.Delivery{To: []exchange.Address{own}, Frame: frame})
	}
}

// patchBySibling returns nil if there is none.
func patchBySibling(e *event, to told, all *objects) protocol.Encoded {
	var old []byte
	if to.effect == changed {
		if !e.old.has(wholeObjects) {
			return nil
		}
		old = e.old.body(wholeObjects).json
	}
	next := e.new.body(wholeObjects)
	var best *protocol.Patch
	for _, sibling := range siblingsOf(e.new, to.listener.matcher, all) {
		delta := protocol.Diff(slices.Concat(old, sibling.body(wholeObjects).json), next.json)
		if best == nil || len(delta) < len(best.Delta) {
			_, name := sibling.names()
			best = &protocol.Patch{Key: next.key, Delta: delta, Check: next.digest.Check(), Sibling: name}
		}
	}
	if best == nil {
		return nil
	}
	return protocol.Encode(best)
}

func siblingsOf(pod *entry, view *selector.Matcher, all *objects) []*entry {
	namespace, _ := pod.names()
	var siblings []*entry
	for other := range all.byNode.of(pod.node) {
		if theirs, _ := other.names(); other != pod && theirs == namespace && other.has(wholeObjects) && other.sizes[wholeObjects] < 4*largeBody && other.in(view) {
			siblings = append(siblings, other)
		}
	}
	if len(siblings) <= siblingsTried {
		return siblings
	}
	slices.SortFunc(siblings, func(a, b *entry) int { return cmp.Compare(b.version, a.version) })
	nearest := slices.MaxFunc(siblings[siblingsTried:], func(a, b *entry) int { return cmp.Compare(sharedStart(a.key, pod.key), sharedStart(b.key, pod.key)) })
	return append(siblings[:siblingsTried], nearest)
}

func sharedStart(a, b string) (length int) {
	for length < min(len(a), len(b)) && a[length] == b[length] {
		length++
	}
	return length
}
