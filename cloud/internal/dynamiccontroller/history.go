package dynamiccontroller

import (
	"slices"
	"sort"

	"github.com/metarelay/metarelay/internal/link"
)

const (
	// A handler's history keeps this many events, or this many bytes of replaced bodies, labels and patches.
	historyEvents = 16384
	historyBytes  = 32 << 20
	// cheapReplay is a replay too small to be worth a comparison's round trip.
	cheapReplay = 16 << 10
)

// history holds every event after floor.
type history struct {
	floor  uint64
	events []*event
	bytes  int
}

func (h *history) add(e *event) {
	e.compact()
	e.bytes += e.old.heldBytes()
	h.events = append(h.events, e)
	h.bytes += e.bytes
	for len(h.events) > historyEvents || h.bytes > historyBytes {
		h.floor = h.events[0].version
		h.bytes -= h.events[0].bytes
		h.events[0], h.events = nil, h.events[1:]
	}
}

// keepOnly lets go of the bodies that are not wanted, and of the frames that were made of them.
func (h *history) keepOnly(wanted func(*entry) formSet) {
	for _, e := range h.events {
		before := e.old.keptBytes()
		for _, side := range [...]*entry{e.old, e.new} {
			if side.keptBytes() > 0 {
				side.keepOnly(wanted(side))
			}
		}
		freed := before - e.old.keptBytes()
		if e.frames != nil && (e.new == nil || !wanted(e.new)[wholeObjects]) {
			e.frames, freed = nil, e.bytes-e.old.heldBytes()
		}
		e.bytes -= freed
		h.bytes -= freed
	}
}

type missedEvent struct {
	*event
	effect effect
}

// between returns a scope's events from one position to another, if the history has them with their
// bodies, and they add up. They do not when the node's version belongs to another history, as after a restore.
func (h *history) between(from, to position, l *SelectorListener) (missed []missedEvent, ok bool) {
	if from.version < h.floor || from.version > to.version {
		return nil, false
	}
	for _, e := range h.events[sort.Search(len(h.events), func(i int) bool { return h.events[i].version > from.version }):] {
		f := e.effectOn(l.matcher)
		if f == unaffected {
			continue
		}
		e = e.seenFrom(e.viewpointOf(l))
		if !e.told(l.form, f) {
			return nil, false
		}
		missed = append(missed, missedEvent{e, f})
		from.digest = from.digest.Plus(e.shift(l.form, f))
	}
	return missed, from.has(to.digest)
}

// replayLimit is what a replay may cost.
type replayLimit struct {
	bytes int
	// nearNet allows little more than the objects that it leaves changed would cost.
	nearNet bool
}

// anyReplay is all that fits a node's queue.
var anyReplay = replayLimit{bytes: link.MaxBacklog / 2}

func (limit replayLimit) allows(missed []missedEvent, in form) bool {
	cost, net := 0, map[string]int{}
	for _, m := range missed {
		cost += len(m.frame(in, m.effect))
		if cost > limit.bytes {
			return false
		}
		if m.effect == left {
			net[m.old.key] = len(m.frame(in, left))
		} else {
			net[m.new.key] = m.new.body(in).size / 4 // as compressed
		}
	}
	for _, size := range net {
		cost -= size
	}
	return !limit.nearNet || cost <= cheapReplay
}

// deleted says whether the history has the deletion of an object.
func (h *history) deleted(uid string) bool {
	for _, e := range slices.Backward(h.events) {
		if e.new == nil && e.old != nil && e.old.uid == uid {
			return true
		}
	}
	return false
}
