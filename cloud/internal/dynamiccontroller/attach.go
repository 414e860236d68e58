package dynamiccontroller

import (
	"slices"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// position is a state of a view.
type position struct {
	version uint64
	digest  protocol.Digest
	// abridged says that of the digest only its Hash is known.
	abridged bool
}

func (p position) has(digest protocol.Digest) bool {
	return p.digest == digest || p.abridged && p.digest.Hash() == digest.Hash()
}

// abridge leaves out a digest that the node has abridged at this position. Many views then get the same frame.
func (p position) abridge(digest protocol.Digest) (_ protocol.Digest, same bool) {
	if p.abridged && p.has(digest) {
		return protocol.Digest{}, true
	}
	return digest, false
}

// snapshot is the state of a view, with its objects in no order. Some may lack their JSON.
type snapshot struct {
	position
	bodies []body
	lag    uint32
	// vague says that some digests are unknown, and so the position's.
	vague bool
}

func lacksJSON(b body) bool { return b.json == nil }

func (h *CommonResourceEventHandler) snapshot(l *SelectorListener) *snapshot {
	entries := h.objects.selected(l.selector, l.matcher)
	s := &snapshot{bodies: make([]body, len(entries)), lag: h.lag()}
	for i, e := range entries {
		if e.has(wholeObjects) && l.form == metadataOnly {
			e.keep(e.kept.json[wholeObjects], formSet{metadataOnly: true})
		}
		s.bodies[i] = e.seenFrom(l.siteIn(e)).body(l.form)
	}
	s.position = position{version: h.version, digest: record.Digest(s.bodies)}
	s.vague = l.form == metadataOnly && slices.ContainsFunc(s.bodies, lacksJSON)
	return s
}

// complete returns a listener's present state with all its JSON.
func (h *CommonResourceEventHandler) complete(l *SelectorListener) (present *snapshot, err error) {
	ctx := l.stream.Context()
	h.slot.wants.makeFirm(l.want)
	for present == nil || slices.ContainsFunc(present.bodies, lacksJSON) {
		if err := h.filler.fill(ctx, l); err != nil {
			return nil, err
		}
		if err := h.await(ctx, func() bool {
			present = h.snapshot(l)
			return true
		}); err != nil {
			return nil, err
		}
	}
	return present, nil
}

// attach makes a listener live if the history leads from the node's position to
// the present, and replays that. Otherwise it returns the present.
func (h *CommonResourceEventHandler) attach(l *SelectorListener, from position, limit replayLimit) (present *snapshot, err error) {
	err = h.await(l.stream.Context(), func() bool {
		// A group has its digest, which spares a fleet that shares a large view one pass for each node.
		now := position{version: h.version}
		l.siteShift = h.confiner.shiftFor(l)
		if g := h.listeners.groups[l.groupKey()]; g != nil {
			now.digest = g.digest.Plus(l.siteShift)
		} else {
			present = h.snapshot(l)
			now = present.position
		}
		missed, ok := h.history.between(from, now, l)
		if !ok || present != nil && present.vague || !limit.allows(missed, l.form) {
			if present == nil {
				present = h.snapshot(l)
			}
			return true
		}
		for _, m := range missed {
			l.stream.SendEncoded(m.frame(l.form, m.effect), nil)
		}
		h.add(l, now.digest)
		if present != nil && !l.once && slices.ContainsFunc(present.bodies, lacksJSON) {
			h.filler.fillLater(l)
		}
		present = nil
		return true
	})
	return present, err
}

func (h *CommonResourceEventHandler) add(l *SelectorListener, digest protocol.Digest) {
	h.slot.wants.makeFirm(l.want)
	live := h.live(digest)
	live.Digest, live.Same = l.subscribedAt.abridge(digest)
	l.stream.Send(live)
	h.listeners.add(l, digest)
	h.metrics.listeners.Inc()
	l.stream.OnEnd(func() {
		_ = h.do(func() { h.remove(l) }) // an ended handler has no listeners
	})
}

func (h *CommonResourceEventHandler) remove(l *SelectorListener) {
	if h.listeners.groupOf(l) != nil {
		h.listeners.remove(l)
		h.metrics.listeners.Dec()
	}
}

// report tells a live listener's node where it stands, behind every event so far.
func (h *CommonResourceEventHandler) report(l *SelectorListener) {
	if g := h.listeners.groupOf(l); g != nil {
		h.listeners.flush([]*SelectorListener{l}, h.deliver)
		l.stream.Send(h.live(g.digest.Plus(l.siteShift)))
	}
}
