package dynamiccontroller

import (
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// expiryWait is how long a deletion waits for others of its version. One that comes later is still passed on.
	expiryWait  = 50 * time.Millisecond
	maxExpiries = 8192
)

// expiries gathers the deletions of one version, so that no snapshot and no node has only some of them.
type expiries struct {
	steps    []*informer.Step
	complete <-chan time.Time
}

func (x *expiries) takes(s *informer.Step) bool {
	return len(x.steps) > 0 && len(x.steps) < maxExpiries && (s.Kind == informer.Deleted && s.Version == x.steps[0].Version || s.Kind == informer.Current)
}

func (x *expiries) add(s *informer.Step) {
	x.steps = append(x.steps, s)
	x.complete = time.After(expiryWait)
}

func (h *CommonResourceEventHandler) applyExpiries() {
	steps := h.expiries.steps
	h.expiries = expiries{}
	if len(steps) <= 1 {
		for _, s := range steps {
			h.applyEvent(s, false, h.deliver)
		}
		return
	}
	audience := sets.New[exchange.Address]()
	for _, s := range steps {
		h.applyEvent(s, true, func(d exchange.Delivery) {
			audience.Insert(d.To...)
			h.deliver(d)
		})
	}
	h.deliver(exchange.Delivery{To: audience.UnsortedList(), Frame: protocol.Encode(&protocol.Progress{Version: h.version})})
}
