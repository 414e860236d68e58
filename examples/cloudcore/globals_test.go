package main

import (
	"flag"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/pflag"
)

// A host's flags, handlers and metrics are its own, whatever the relay imports.
func TestLinkingTheRelayInTouchesNothingGlobal(t *testing.T) {
	flag.VisitAll(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			t.Errorf("the flag -%s is defined", f.Name)
		}
	})
	if pflag.CommandLine.HasFlags() {
		t.Errorf("flags are defined:\n%s", pflag.CommandLine.FlagUsages())
	}
	for _, path := range []string{"/metrics", "/healthz", "/debug/pprof/"} {
		if _, pattern := http.DefaultServeMux.Handler(httptest.NewRequest(http.MethodGet, path, nil)); pattern != "" {
			t.Errorf("the default mux serves %s", path)
		}
	}
	families, err := prometheus.DefaultGatherer.Gather()
	if err != nil {
		t.Fatal(err)
	}
	for _, family := range families {
		if name := family.GetName(); !strings.HasPrefix(name, "go_") && !strings.HasPrefix(name, "process_") {
			t.Errorf("the default registry has %s", name)
		}
	}
}
