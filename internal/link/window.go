package link

import "time"

const (
	minWindow = 3 * ackEvery
	maxWindow = 4 << 20
	// queueDelay is how long the window lets data wait in the path's buffers.
	queueDelay = 300 * time.Millisecond
)

// window limits the bytes in flight. Without it a snapshot would fill the
// buffers of a slow path, and every later frame would wait behind all of it.
// It grows while acknowledgements come promptly, and shrinks when they lag.
type window struct {
	size        uint64
	sent, acked uint64

	// One packet at a time is timed: the one that ends at byte timedEnd.
	timedEnd uint64
	timedAt  time.Time
	fastest  time.Duration
}

func (w *window) open() bool { return w.sent-w.acked < w.size }

func (w *window) onSend(bytes int, now time.Time) {
	w.sent += uint64(bytes) //nolint:gosec // a length
	// Only a packet that fills the window is sure to be acknowledged at once.
	if w.timedEnd == 0 && !w.open() {
		w.timedEnd, w.timedAt = w.sent-ackEvery, now
	}
}

func (w *window) onAck(total uint64, now time.Time) bool {
	if total < w.acked || total > w.sent {
		return false
	}
	w.acked = total
	if w.timedEnd == 0 || total < w.timedEnd {
		return true
	}
	trip := now.Sub(w.timedAt)
	if w.timedEnd = 0; w.fastest == 0 || trip < w.fastest {
		w.fastest = trip
	}
	switch {
	case trip < w.fastest+queueDelay/2:
		w.size = min(w.size*3/2, maxWindow)
	case trip > w.fastest+queueDelay:
		w.size = max(w.size*2/3, minWindow)
	}
	return true
}
