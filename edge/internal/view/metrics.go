package view

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	checks, repairs, restores, evictions, expired prometheus.Counter
}

// The states of a view, as metrics name them.
const (
	stateLive    = "live"
	stateStale   = "stale"
	stateDormant = "dormant"
)

func (v *view) state() string {
	if v.follower == nil || v.follower.onlyCheck {
		return stateDormant
	}
	if _, stale := v.currency(); stale {
		return stateStale
	}
	return stateLive
}

func (m *Manager) registerMetrics() {
	with := promauto.With(m.options.Registry)
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: "metarelay_edge_" + name + "_total", Help: help})
	}
	m.metrics = metrics{
		checks:    counter("resyncs", "Periodic checks of views."),
		repairs:   counter("divergences", "Views that differed from the cloud's or on disk, and were repaired."),
		restores:  counter("restores", "Views that were replaced because the cluster was restored."),
		evictions: counter("evictions", "Views evicted by the disk budget."),
		expired:   counter("watchers_expired", "Watchers that fell off the end of a view's history."),
	}
	gauge := func(options prometheus.GaugeOpts, read func() int64) {
		with.NewGaugeFunc(options, func() float64 {
			m.mu.Lock()
			defer m.mu.Unlock()
			return float64(read())
		})
	}
	gauge(prometheus.GaugeOpts{Name: "metarelay_edge_view_bytes", Help: "Size of all views, as the disk budget counts it."}, func() int64 { return m.bytes })
	gauge(prometheus.GaugeOpts{Name: "metarelay_edge_lag_seconds", Help: "Age of the stalest view in use, and 0 while all are live."}, func() (oldest int64) {
		for v := range m.awake {
			if currentAt, _ := v.currency(); v.ready() && v.state() == stateStale {
				oldest = max(oldest, int64(time.Since(currentAt).Seconds()))
			}
		}
		return oldest
	})
	for _, state := range []string{stateLive, stateStale, stateDormant} {
		gauge(prometheus.GaugeOpts{Name: "metarelay_edge_views", Help: "Views, by state.", ConstLabels: prometheus.Labels{"state": state}}, func() (count int64) {
			for v := range m.all() {
				if v.state() == state {
					count++
				}
			}
			return count
		})
	}
}
