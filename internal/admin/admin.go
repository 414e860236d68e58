// Package admin serves the health checks, metrics, log level and profiles of either side.
package admin

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/metarelay/metarelay/internal/version"
)

// Check is a named condition. Probe must not block.
type Check struct {
	Name  string
	Probe func() error
	// Warns makes a failure a part of the answer, which still succeeds.
	Warns bool
}

// NewRegistry returns a metrics registry with the process's own metrics in it.
func NewRegistry(prefix string) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	promauto.With(registry).NewGauge(prometheus.GaugeOpts{
		Name: prefix + "_build_info", Help: "Always 1, with the release as a label.", ConstLabels: prometheus.Labels{"version": version.Get()},
	}).Set(1)
	return registry
}

// Options say what the admin port serves.
type Options struct {
	Registry       *prometheus.Registry
	Healthy, Ready []Check
	Pprof          bool
}

// Handler serves /healthz, /readyz, /metrics, /logging and, if wanted, /debug/pprof/.
func Handler(options Options) *http.ServeMux {
	ping := checks{{Name: "ping", Probe: func() error { return nil }}}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", slices.Concat(ping, options.Healthy))
	mux.Handle("GET /readyz", slices.Concat(ping, options.Ready))
	mux.Handle("GET /metrics", promhttp.HandlerFor(options.Registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /logging", showLevel)
	mux.HandleFunc("PUT /logging", setLevel)
	mux.HandleFunc("POST /logging", setLevel)
	if options.Pprof {
		mux.HandleFunc("GET /debug/pprof/{name...}", profile)
	}
	return mux
}

// checks answers in the apiserver's manner, with ?verbose and ?exclude=NAME.
type checks []Check

func (all checks) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var report strings.Builder
	failed, warned := false, false
	for _, c := range all {
		if slices.Contains(r.URL.Query()["exclude"], c.Name) {
			continue
		}
		switch err := c.Probe(); {
		case err == nil:
			fmt.Fprintf(&report, "[+]%s ok\n", c.Name)
		case c.Warns:
			warned = true
			fmt.Fprintf(&report, "[!]%s warns: %v\n", c.Name, err)
		default:
			failed = true
			fmt.Fprintf(&report, "[-]%s failed: %v\n", c.Name, err)
		}
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	switch {
	case failed:
		w.WriteHeader(http.StatusServiceUnavailable)
		fmt.Fprint(w, report.String())
	case warned || r.URL.Query().Has("verbose"):
		fmt.Fprint(w, report.String(), "ok")
	default:
		fmt.Fprint(w, "ok")
	}
}
