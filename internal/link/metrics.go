package link

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// CountBytes registers a side's byte counters, and returns the Options.Count that feeds them.
func CountBytes(registry prometheus.Registerer, prefix string) func(received, sent int) {
	bytes := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: prefix + "_link_bytes_total", Help: "Bytes of packets on the link, without WebSocket and TLS framing.",
	}, []string{"direction"})
	in, out := bytes.WithLabelValues("received"), bytes.WithLabelValues("sent")
	return func(received, sent int) {
		if received > 0 {
			in.Add(float64(received))
		} else {
			out.Add(float64(sent))
		}
	}
}
