package catalog

import (
	"context"
	"time"

	"github.com/metarelay/metarelay/edge/internal/mirror"
)

// stopWait is how long a view that lacks memory waits for another's mirror to stop.
const stopWait = time.Second

// room is what one view may take from the others: the dormant ones, and the idle ones that only its own caller has needed.
type room struct {
	*evictor
	growing *view
}

func (e *evictor) roomFor(v *view) mirror.Room { return room{e, v} }

// idleFor says that a view has no reader, and that no other caller has needed it.
func (u use) idleFor(caller string) bool {
	return u.readers == 0 && caller != "" && u.demand.opener == caller && !u.demand.shared
}

// outranked returns what a view that is in use may take as a last resort. Of two that no longer
// fit together, the larger goes if it came later or has no reader: its appetite is the cause.
// So do the unread views of a caller who has more awake, in all, than this view's caller. An essential caller's view outranks all.
func (r room) outranked() func(*view, use) bool {
	own, size := r.growing.peek(), r.growing.record().Bytes
	inUse := r.growing.stored() && (own.readers > 0 || r.growing.held())
	appetites := r.appetites()
	essential := r.growing.pinned() || r.growing.catalog.mayPin(own.demand.opener)
	return func(v *view, u use) bool {
		larger := v.record().Bytes > size && (u.readers == 0 || u.wokeAt.After(own.wokeAt))
		greedier := u.idleFor(u.demand.opener) && appetites[u.demand.opener] > appetites[own.demand.opener]
		return essential || inUse && (larger || greedier) || unused(u) || u.idleFor(own.demand.opener)
	}
}

// appetites returns the size of the awake views that each caller has opened.
func (e *evictor) appetites() map[string]int64 {
	bytes := map[string]int64{}
	for _, v := range e.index.all() {
		if u := v.peek(); u.life == awake {
			bytes[u.demand.opener] += v.record().Bytes
		}
	}
	return bytes
}

// FreeDisk evicts nothing in an outage, when it could not be fetched again.
func (r room) FreeDisk(bytes int64) bool {
	caller := r.growing.peek().demand.opener
	spare := func(_ *view, u use) bool { return unused(u) || u.idleFor(caller) }
	return r.online() && (r.evict(bytes, r.growing, spare) || r.evict(bytes, r.growing, r.outranked()))
}

// FreeMemory takes nothing off the disk. In an outage it may unload any view that has no reader.
func (r room) FreeMemory(bytes int64) (freed bool) {
	outranked := r.outranked()
	for _, v := range r.leastUsed() {
		size, u := v.replica.IndexMemory(), v.peek()
		if bytes <= 0 || size == 0 || v == r.growing || u.readers > 0 || r.online() && !outranked(v, u) {
			continue
		}
		if u.life == awake && v.sleepIfUnneeded(0) {
			ctx, cancel := context.WithTimeout(context.Background(), stopWait)
			u.mirror.Await(ctx, func(*mirror.Status) bool { return false })
			cancel()
		}
		if v.replica.Unload() {
			bytes, freed = bytes-size, true
		}
	}
	return freed
}
