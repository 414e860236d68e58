// Package admin serves the health checks and metrics of either side.
package admin

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Check is a named condition. Probe must not block.
type Check struct {
	Name  string
	Probe func() error
}

// NewRegistry returns a metrics registry with the process's own metrics in it.
func NewRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// Handler serves /healthz, /readyz and /metrics.
func Handler(registry *prometheus.Registry, healthy, ready []Check) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", checks(healthy))
	mux.Handle("GET /readyz", checks(ready))
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return mux
}

// checks answers in the apiserver's manner, with ?verbose and ?exclude=NAME.
type checks []Check

func (all checks) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var report strings.Builder
	failed := false
	for _, c := range all {
		if slices.Contains(r.URL.Query()["exclude"], c.Name) {
			continue
		}
		if err := c.Probe(); err != nil {
			failed = true
			fmt.Fprintf(&report, "[-]%s failed: %v\n", c.Name, err)
		} else {
			fmt.Fprintf(&report, "[+]%s ok\n", c.Name)
		}
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch {
	case failed:
		w.WriteHeader(http.StatusServiceUnavailable)
		fmt.Fprint(w, report.String())
	case r.URL.Query().Has("verbose"):
		fmt.Fprint(w, report.String(), "ok")
	default:
		fmt.Fprint(w, "ok")
	}
}
