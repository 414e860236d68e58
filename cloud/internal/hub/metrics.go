package hub

import (
	"errors"
	"math"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/internal/link"
)

// The hub's own reasons for ending a link.
const (
	dropReplaced link.DropReason = "link_replaced"
	dropDenied   link.DropReason = "link_denied"
	dropDrained  link.DropReason = "link_drained"
)

func dropReason(cause error) link.DropReason {
	switch _, denied := errors.AsType[authority.Denial](cause); {
	case denied || errors.Is(cause, errNameInUse):
		return dropDenied
	case errors.Is(cause, errReplaced):
		return dropReplaced
	case errors.Is(cause, errDraining):
		return dropDrained
	}
	return link.ReasonOf(cause)
}

func (h *Hub) registerMetrics(registry prometheus.Registerer) {
	h.count = link.CountBytes(registry, "metarelay_cloud")
	h.dropped = link.CountDrops(registry, "metarelay_cloud", dropReplaced, dropDenied, dropDrained)
	fold := func(options prometheus.GaugeOpts, start float64, with func(float64, *session) float64) {
		promauto.With(registry).NewGaugeFunc(options, func() float64 {
			h.mu.RLock()
			defer h.mu.RUnlock()
			value := start
			for _, s := range h.byNode {
				value = with(value, s)
			}
			return value
		})
	}
	fold(prometheus.GaugeOpts{Name: "metarelay_cloud_nodes", Help: "Nodes connected to this replica."}, 0,
		func(count float64, _ *session) float64 { return count + 1 })
	fold(prometheus.GaugeOpts{Name: "metarelay_cloud_backlog_bytes", Help: "Bytes that wait to be sent, to all nodes together."}, 0,
		func(sum float64, s *session) float64 { return sum + float64(s.conn.Backlog()) })
	expiry := func(certificate string) prometheus.GaugeOpts {
		return prometheus.GaugeOpts{
			Name: "metarelay_cloud_certificate_expiry_timestamp_seconds", ConstLabels: prometheus.Labels{"certificate": certificate},
			Help: "When the CA's certificate expires, and when the first of the connected nodes' does.",
		}
	}
	fold(expiry("node"), math.Inf(1), func(first float64, s *session) float64 { return min(first, float64(s.cert.Load().NotAfter.Unix())) })
	promauto.With(registry).NewGaugeFunc(expiry("ca"), func() float64 { return float64(h.Authority.Expires().Unix()) })
}
