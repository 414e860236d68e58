package dynamiccontroller

import (
	"slices"
	"sort"

	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// A handler's history keeps this many events, or this many bytes of replaced objects.
	historyEvents = 16384
	historyBytes  = 32 << 20
	// cheapReplay is a replay too small to be worth a comparison's round trip.
	cheapReplay = 16 << 10
)

// event is one change of one object. old or new is nil where it did not exist.
type event struct {
	old, new *record.Record
	version  uint64
	// shared says that other events have the same version.
	shared bool
	// The frames, and the same event of the metadata alone, are made on first use, once for all nodes.
	frames   [effects]protocol.Encoded
	metadata *event
}

// form is how much of each object a listener gets.
type form int

const (
	wholeObjects form = iota
	metadataOnly
	forms
)

func (f form) of(records []*record.Record) []*record.Record {
	if f == metadataOnly {
		for i, r := range records {
			records[i] = r.Metadata()
		}
	}
	return records
}

func (e *event) in(f form) *event {
	if f == wholeObjects {
		return e
	}
	if e.metadata == nil {
		e.metadata = &event{old: e.old.Metadata(), new: e.new.Metadata(), version: e.version, shared: e.shared}
	}
	return e.metadata
}

// effect is what an event means to one scope.
type effect int

const (
	unaffected effect = iota
	entered
	changed
	left
	effects
)

func (e *event) effectOn(m *selector.Matcher) effect {
	switch was, is := e.old.In(m), e.new.In(m); {
	case was && is:
		return changed
	case is:
		return entered
	case was:
		return left
	}
	return unaffected
}

// shift is what the event adds to the digest of a scope on which it has this effect.
func (e *event) shift(f effect) (by protocol.Digest) {
	if f == entered || f == changed {
		by = by.Plus(e.new.Digest)
	}
	if f == left || f == changed {
		by = by.Minus(e.old.Digest)
	}
	return by
}

func (e *event) frame(f effect) protocol.Encoded {
	if e.frames[f] != nil {
		return e.frames[f]
	}
	if f == left {
		e.frames[f] = protocol.Encode(&protocol.Remove{Key: e.old.Key, Version: e.version, More: e.shared})
	} else if f == entered {
		e.frames[f] = protocol.Encode(&protocol.Put{Object: e.new.JSON})
	} else if delta := protocol.Diff(e.old.JSON, e.new.JSON); len(delta) < len(e.new.JSON) {
		e.frames[f] = protocol.Encode(&protocol.Patch{Key: e.new.Key, Delta: delta, Check: e.new.Digest.Check()})
	} else {
		e.frames[f] = e.frame(entered)
	}
	return e.frames[f]
}

// history holds every event after floor.
type history struct {
	floor  uint64
	events []*event
	bytes  int
}

func (h *history) add(e *event) {
	h.events = append(h.events, e)
	h.bytes += e.old.Size()
	for len(h.events) > historyEvents || h.bytes > historyBytes {
		h.floor = h.events[0].version
		h.bytes -= h.events[0].old.Size()
		h.events[0], h.events = nil, h.events[1:]
	}
}

type missedEvent struct {
	*event
	effect effect
}

// between returns a scope's events from one position to another, if the history
// has them and they add up. They do not when the node's version belongs to
// another history, as after a restore.
func (h *history) between(from, to position, l *SelectorListener) (missed []missedEvent, ok bool) {
	if from.version < h.floor || from.version > to.version {
		return nil, false
	}
	digest := from.digest
	for _, e := range h.events[sort.Search(len(h.events), func(i int) bool { return h.events[i].version > from.version }):] {
		if f := e.effectOn(l.matcher); f != unaffected {
			missed = append(missed, missedEvent{e.in(l.form), f})
			digest = digest.Plus(e.in(l.form).shift(f))
		}
	}
	return missed, digest == to.digest
}

// replayLimit is what a replay may cost.
type replayLimit struct {
	bytes int
	// nearNet allows little more than the objects that it leaves changed would cost.
	nearNet bool
}

// anyReplay is all that fits a node's queue.
var anyReplay = replayLimit{bytes: link.MaxBacklog / 2}

func (limit replayLimit) allows(missed []missedEvent) bool {
	cost, net := 0, map[string]int{}
	for _, m := range missed {
		cost += len(m.frame(m.effect))
		if cost > limit.bytes {
			return false
		}
		if m.effect == left {
			net[m.old.Key] = len(m.frame(left))
		} else {
			net[m.new.Key] = m.new.Size() / 4 // as compressed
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
		if e.new == nil && e.old != nil && e.old.UID == uid {
			return true
		}
	}
	return false
}
