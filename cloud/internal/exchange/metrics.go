package exchange

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// Reasons for refusing a node itself, beside those for refusing its streams. They do not travel.
const (
	RefusedNode protocol.Reason = "node-denied"
	RefusedName protocol.Reason = "name-in-use"
	RefusedRate protocol.Reason = "join-rate"
)

// CountRefusals registers the counter of refusals, and returns what feeds it.
func CountRefusals(registry prometheus.Registerer) func(protocol.Reason) {
	refusals := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "metarelay_cloud_refusals_total", Help: "Joins, links and streams that were refused, by reason.",
	}, []string{"reason"})
	for _, reason := range []protocol.Reason{
		RefusedNode, RefusedName, RefusedRate, protocol.Unavailable, protocol.Interrupted, protocol.NotFound, protocol.CloudForbidden,
		protocol.GrantRefused, protocol.ForeignGrant, protocol.Unsupported, protocol.CallerGone, protocol.TooMany,
	} {
		refusals.WithLabelValues(string(reason))
	}
	return func(reason protocol.Reason) { refusals.WithLabelValues(string(reason)).Inc() }
}
