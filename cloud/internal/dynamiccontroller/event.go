package dynamiccontroller

import (
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// event is one change of one object. old or new is nil where it did not exist.
type event struct {
	old, new *entry
	version  uint64
	// shared says that other events have the same version.
	shared bool
	// bytes is what the history counts for it.
	bytes int
	// The frames are made on first use, once for all nodes.
	frames *[forms][effects]protocol.Encoded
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
	switch was, is := e.old.in(m), e.new.in(m); {
	case was && is:
		return changed
	case is:
		return entered
	case was:
		return left
	}
	return unaffected
}

// told says whether enough has been kept to tell a node of the event.
func (e *event) told(in form, f effect) bool {
	if e.frames != nil && e.frames[in][f] != nil && in == wholeObjects {
		return true
	}
	return (f == left || e.new.has(in)) && (f == entered || in == wholeObjects || e.old.has(in))
}

// largeBody is the size from which the history has a patch in place of a body.
const largeBody = 16 << 10

// compact lets go of a large body that the event replaces, unless a replay may need that whole.
func (e *event) compact() {
	if e.new != nil && e.new.has(wholeObjects) {
		e.new.kept.replayed = e.old == nil || !e.old.selectedAs(e.new) || e.new.sizes[wholeObjects] < largeBody
		if !e.new.kept.replayed {
			e.bytes += len(e.frame(wholeObjects, changed))
		}
	}
	if e.old != nil && e.old.has(wholeObjects) && !e.old.kept.replayed && e.old.sizes[wholeObjects] >= largeBody {
		e.old.keepOnly(formSet{metadataOnly: true})
	}
}

// shift is what the event adds to the digest of a scope on which it has this effect.
func (e *event) shift(in form, f effect) (by protocol.Digest) {
	if f == entered || f == changed {
		by = by.Plus(e.new.body(in).digest)
	}
	if f == left || f == changed {
		by = by.Minus(e.old.body(in).digest)
	}
	return by
}

func (e *event) frame(in form, f effect) protocol.Encoded {
	if e.frames == nil {
		e.frames = new([forms][effects]protocol.Encoded)
	}
	if e.frames[in][f] == nil {
		e.frames[in][f] = e.encode(in, f)
	}
	return e.frames[in][f]
}

func (e *event) encode(in form, f effect) protocol.Encoded {
	if f == left {
		return protocol.Encode(&protocol.Remove{Key: e.old.key, Version: e.version, More: e.shared})
	}
	next := e.new.body(in)
	if f == entered {
		return protocol.Encode(&protocol.Put{Object: next.json})
	}
	if e.old.has(in) {
		if delta := protocol.Diff(e.old.body(in).json, next.json); len(delta) < next.size {
			return protocol.Encode(&protocol.Patch{Key: next.key, Delta: delta, Check: next.digest.Check()})
		}
	}
	return e.frame(in, entered)
}
