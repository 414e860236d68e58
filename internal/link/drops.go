package link

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// DropReason says why something was given up. It is a metric's label.
type DropReason string

const (
	// DropBacklog is a stream's backlog, or a link, whose peer fell too far behind.
	DropBacklog DropReason = "backlog"
	dropSilent  DropReason = "link_silent"
	dropClosed  DropReason = "link_closed"
)

// ErrBacklog is why a link ends that cannot do without a backlog which was shed.
var ErrBacklog = errors.New("the peer does not take what is sent to it")

// ReasonOf classifies what Run returned.
func ReasonOf(cause error) DropReason {
	switch {
	case errors.Is(cause, ErrSilent):
		return dropSilent
	case errors.Is(cause, ErrBacklog):
		return DropBacklog
	}
	return dropClosed
}

// CountDrops registers a side's counter of drops, with any reasons of its own.
func CountDrops(registry prometheus.Registerer, prefix string, own ...DropReason) func(DropReason) {
	drops := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: prefix + "_drops_total", Help: "Links and backlogs that were given up, by reason.",
	}, []string{"reason"})
	for _, reason := range append(own, DropBacklog, dropSilent, dropClosed) {
		drops.WithLabelValues(string(reason))
	}
	return func(reason DropReason) { drops.WithLabelValues(string(reason)).Inc() }
}
