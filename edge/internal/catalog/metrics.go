package catalog

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	checks, repairs, restores, evictions prometheus.Counter
}

func registerMetrics(c *Catalog) metrics {
	with := promauto.With(c.options.Registry)
	gauge := func(name, help string, labels prometheus.Labels, read func() int64) {
		with.NewGaugeFunc(prometheus.GaugeOpts{Name: "metarelay_edge_" + name, Help: help, ConstLabels: labels}, func() float64 { return float64(read()) })
	}
	gauge("view_bytes", "Size of all views, as the disk budget counts it.", nil, c.options.Store.Views.Used)
	gauge("memory_bytes", "Memory in use, as the memory budget counts it.", nil, c.options.Memory.Used)
	gauge("lag_seconds", "Age of the stalest view in use, and 0 while all are live.", nil, func() (oldest int64) {
		for _, v := range c.index.all() {
			if state, age := v.state(); state == stateStale && !age.CurrentAt.IsZero() {
				oldest = max(oldest, int64(Since(age.CurrentAt).Seconds()))
			}
		}
		return oldest
	})
	for _, counted := range []string{stateLive, stateStale, stateDormant} {
		gauge("views", "Views, by state.", prometheus.Labels{"state": counted}, func() (count int64) {
			for _, v := range c.index.all() {
				if state, _ := v.state(); state == counted {
					count++
				}
			}
			return count
		})
	}
	counter := func(name, help string) prometheus.Counter {
		return with.NewCounter(prometheus.CounterOpts{Name: "metarelay_edge_" + name + "_total", Help: help})
	}
	return metrics{
		checks:    counter("resyncs", "Periodic checks of views."),
		repairs:   counter("divergences", "Views that differed from the cloud's or on disk, and were repaired."),
		restores:  counter("restores", "Views that were replaced because the cluster was restored."),
		evictions: counter("evictions", "Views evicted by the budgets."),
	}
}
