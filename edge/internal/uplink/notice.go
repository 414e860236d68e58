package uplink

import (
	"sync"
	"time"
)

// Notice holds the latest frame of one type that the cloud has sent unasked.
type Notice[Frame any] struct {
	mu       sync.Mutex
	frame    *Frame
	received time.Time
	replaced chan struct{}
}

// Latest returns the frame, or nil if none has come, and a channel that is closed when the next does.
func (n *Notice[Frame]) Latest() (*Frame, <-chan struct{}) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.replaced == nil {
		n.replaced = make(chan struct{})
	}
	return n.frame, n.replaced
}

func (n *Notice[Frame]) set(frame *Frame) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.frame = frame
	n.received = time.Now()
	if n.replaced != nil {
		close(n.replaced)
		n.replaced = nil
	}
}

// CloudTime returns the time by the cloud's clock, if the cloud has told it since
// the node started. Setting the node's own clock does not change it.
func (u *Uplink) CloudTime() (now time.Time, known bool) {
	u.Cluster.mu.Lock()
	defer u.Cluster.mu.Unlock()
	if u.Cluster.frame == nil {
		return time.Time{}, false
	}
	return time.UnixMilli(u.Cluster.frame.Time).Add(time.Since(u.Cluster.received)), true
}
