package dynamiccontroller

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	informers, listeners prometheus.Gauge
	events, breaks       prometheus.Counter
	lag                  prometheus.Histogram
	// fills counts the lists that were made for bodies.
	fills    prometheus.Counter
	troubles *troubles
	// The ways in which a view catches up.
	byReplay, byDigest, byDifference, inFull prometheus.Counter
}

func newMetrics(registry prometheus.Registerer) metrics {
	with := promauto.With(registry)
	catchUps := with.NewCounterVec(prometheus.CounterOpts{Name: "metarelay_cloud_catch_ups_total", Help: "Catch-ups of views, by method."}, []string{"method"})
	return metrics{
		informers: with.NewGauge(prometheus.GaugeOpts{Name: "metarelay_cloud_informers", Help: "Running informers."}),
		listeners: with.NewGauge(prometheus.GaugeOpts{Name: "metarelay_cloud_listeners", Help: "Live views of the connected nodes."}),
		events:    with.NewCounter(prometheus.CounterOpts{Name: "metarelay_cloud_events_total", Help: "Events received from the apiserver."}),
		breaks:    with.NewCounter(prometheus.CounterOpts{Name: "metarelay_cloud_relists_total", Help: "Informers whose history broke, so that their listeners had to catch up."}),
		lag: with.NewHistogram(prometheus.HistogramOpts{
			Name: "metarelay_cloud_event_lag_seconds", Help: "Time from reading an event to handing it to the hub.", Buckets: prometheus.ExponentialBuckets(0.0001, 4, 9),
		}),
		fills: with.NewCounter(prometheus.CounterOpts{Name: "metarelay_cloud_body_lists_total", Help: "Lists that fetched bodies which no listener had wanted before."}),
		troubles: newTroubles(with.NewGaugeVec(prometheus.GaugeOpts{
			Name: "metarelay_cloud_unsynced_informers", Help: "Informers that cannot follow their resource, so that nodes forward its reads.",
		}, []string{"resource", "cause"})),
		byReplay: catchUps.WithLabelValues("replay"), byDigest: catchUps.WithLabelValues("digest"),
		byDifference: catchUps.WithLabelValues("difference"), inFull: catchUps.WithLabelValues("full"),
	}
}
