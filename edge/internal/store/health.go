package store

import (
	"sync"
	"time"

	"k8s.io/klog/v2"
)

// The writers that are no view.
const (
	housekeeping = 0
	upkeep       = -1
)

// health holds the last error of each writer whose last write failed.
type health struct {
	mu      sync.Mutex
	failing map[int64]error
	since   time.Time
}

func (h *health) note(writer int64, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	wasHealthy := len(h.failing) == 0
	delete(h.failing, writer)
	if err != nil {
		h.failing[writer] = err
	}
	switch healthy := len(h.failing) == 0; {
	case wasHealthy && !healthy:
		h.since = time.Now()
		klog.ErrorS(err, "The node serves what it has, and will catch up when it can write again")
	case healthy && !wasHealthy:
		klog.InfoS("No write to the database is failing any more")
	}
}

func (h *health) problem() (since time.Time, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, err := range h.failing {
		return h.since, err
	}
	return time.Time{}, nil
}
