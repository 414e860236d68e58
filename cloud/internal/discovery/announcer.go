package discovery

import (
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// standing is what nodes may believe of the polls.
type standing int

const (
	succeeding standing = iota
	// failing means that a node may have been refused, and so waits to hear of the next success.
	failing
	// doubted means that all nodes have been told.
	doubted
)

// announcer tells all nodes when to look at their copies again.
type announcer struct {
	deliver     func(exchange.Delivery)
	standing    standing
	sum         uint64
	succeededAt time.Time
}

// note takes a poll's result. Of an apiserver that is down, nodes hear in another way.
func (a *announcer) note(p *poll, down bool) {
	switch {
	case p.err == nil:
		if a.standing == doubted {
			klog.InfoS("Discovery can be read again")
		}
		if a.standing != succeeding || p.sum != a.sum {
			a.announce(p.sum)
		}
		a.standing, a.sum, a.succeededAt = succeeding, p.sum, time.Now()
	case a.standing == doubted:
	case down || time.Since(a.succeededAt) < doubtAfter:
		a.standing = failing
	default:
		klog.InfoS("Cannot read discovery; nodes forward their callers' reads of it", "cause", p.err.Error())
		a.standing = doubted
		// No copy has this sum, so each node asks, and is refused.
		a.announce(0)
	}
}

func (a *announcer) announce(sum uint64) {
	a.deliver(exchange.Delivery{Everyone: true, Frame: protocol.Encode(&protocol.Documents{Sum: sum})})
}
