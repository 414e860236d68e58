package dynamiccontroller

import (
	"time"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// trustedFor is how long nodes may take a handler for current without being told. Their ages are too low by this at most.
const trustedFor = informer.CurrentEvery

// liveness is when a handler's watch was last known to be current.
type liveness struct {
	currentAt time.Time
	overdue   <-chan time.Time
	// behind says that the listeners have been told.
	behind bool
}

func (h *CommonResourceEventHandler) confirm(currentAt time.Time) {
	if currentAt.Before(h.liveness.currentAt) {
		return
	}
	left := time.Until(currentAt.Add(trustedFor))
	wasBehind := h.liveness.behind
	h.liveness = liveness{currentAt: currentAt, overdue: time.After(left), behind: left <= 0}
	if wasBehind && !h.liveness.behind {
		h.reportToAll()
	}
}

func (h *CommonResourceEventHandler) fallBehind() {
	h.liveness.behind = true
	h.reportToAll()
}

func (h *CommonResourceEventHandler) reportToAll() {
	h.listeners.flushAll(h.deliver)
	audiences := map[protocol.Digest][]exchange.Address{}
	for _, g := range h.listeners.groups {
		for l := range g.members.All {
			digest := g.digest.Plus(l.siteShift)
			audiences[digest] = append(audiences[digest], l.stream.Address)
		}
	}
	for digest, audience := range audiences {
		h.deliver(exchange.Delivery{To: audience, Frame: protocol.Encode(h.live(digest))})
	}
}

func (h *CommonResourceEventHandler) live(digest protocol.Digest) *protocol.Live {
	return &protocol.Live{Version: h.version, Digest: digest, Lag: h.lag()}
}

func (h *CommonResourceEventHandler) lag() (seconds uint32) {
	if !h.liveness.behind {
		return 0
	}
	return uint32(time.Since(h.liveness.currentAt).Seconds())
}
