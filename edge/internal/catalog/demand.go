package catalog

import (
	"math"
	"time"
)

const (
	// SmallView is the most that a view may cost the link for a reader that wants only a little of it.
	SmallView = 200 << 10
	unlimited = math.MaxInt64
)

// need is what a reader wants of a view.
type need int

const (
	// guest could be served by a narrower view. It keeps this one neither awake nor paid for.
	guest need = iota
	// frugal wants a table, a page or only the next events, which is worth a small view.
	frugal
	// full wants all that the view has.
	full
)

// demand is who wants an awake view, and so what it may cost the link. Bytes are counted from when it woke.
type demand struct {
	// opener is the caller whose limit it counts against, and shared says that others have needed it too.
	opener string
	shared bool

	readers  [full + 1]int
	neededAt time.Time
	// pending is the strongest need that waits for the view to catch up, though its reader may have left.
	pending need
	// page is the largest page that was asked for. A view of no more objects is wanted in full.
	page uint64
	// paid is the cost that readers have made up for.
	paid int64
}

func (d *demand) needed() bool { return d.readers[frugal]+d.readers[full] > 0 }

func (d *demand) join(n need, caller string, live bool, cost int64) {
	d.readers[n]++
	d.shared = d.shared || caller != d.opener
	d.paid = cost
	if !live {
		d.pending = max(d.pending, n)
	}
}

func (d *demand) leave(n need, cost int64) {
	d.readers[n]--
	d.neededAt = time.Now()
	if n == full {
		d.paid = cost
	}
}

func (d *demand) caughtUp(cost int64) {
	if d.pending == full {
		d.paid = cost
	}
	d.pending = guest
}

// allowance is the most that the view may have cost. Without readers, following it may cost what
// fetching it anew would, and never much more than the read that woke it would have cost directly.
func (d *demand) allowance(objects uint64, size int64) int64 {
	const slack, mostUnread, bestCompression = 16 << 10, 240 << 10, 32
	if d.pending == frugal && objects != 0 && objects <= d.page {
		d.pending = full
	}
	switch {
	case d.readers[full] > 0 || d.pending == full:
		return unlimited
	case d.pending == frugal:
		return d.paid + SmallView
	}
	return d.paid + min(size+slack, mostUnread+size/bestCompression)
}
