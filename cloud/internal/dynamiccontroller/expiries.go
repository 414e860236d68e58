package dynamiccontroller

import (
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// expiryWait is how long a deletion waits for others of its version. One that comes later is still passed on.
	expiryWait  = 50 * time.Millisecond
	maxExpiries = 8192
)

// expires says whether the resource's objects are on etcd leases. Those on one lease go in one transaction, and so at one version.
func (a api) expires() bool { return a.gvr.Resource == "events" }

// expiries gathers the deletions of one version, so that no snapshot and no node has only some of them.
type expiries struct {
	steps    []*step
	complete <-chan time.Time
}

func (x *expiries) takes(s *step) bool {
	return len(x.steps) > 0 && len(x.steps) < maxExpiries && (s.version == x.steps[0].version || !s.currentAt.IsZero())
}

func (x *expiries) add(s *step) {
	x.steps = append(x.steps, s)
	x.complete = time.After(expiryWait)
}

func (h *CommonResourceEventHandler) applyExpiries() {
	steps := h.expiries.steps
	h.expiries = expiries{}
	if len(steps) <= 1 {
		for _, s := range steps {
			h.applyEvent(s, false, h.center.deliver)
		}
		return
	}
	audience := sets.New[exchange.Address]()
	for _, s := range steps {
		h.applyEvent(s, true, func(d exchange.Delivery) {
			audience.Insert(d.To...)
			h.center.deliver(d)
		})
	}
	h.center.deliver(exchange.Delivery{To: audience.UnsortedList(), Frame: protocol.Encode(&protocol.Progress{Version: h.version})})
}
