//go:build clusters

// These tests run on clusters of other shapes. `make test-clusters` finds them by their names.

package robustness

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/clients"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/endtoend"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestClusterWithALaggingApiserverBehindABalancer(t *testing.T) {
	restart := fault{"lagging apiserver restarted", true, func(r *run, _ *node) { r.Crash(r.Plane.Lagging) }}
	underLoad(t, setting{shape: controlplane.Balanced}, func(r *run) {
		r.injectFaults(append(slices.Clone(allFaults), restart))
		r.awaitLag(time.Second)
		// Only the clouds call the balancer.
		r.Eventually("both apiservers to have served the clouds", func() error {
			prompt, lagging := r.Plane.Balancer.Served("/configmaps")
			least := min(prompt.Watches, prompt.Reads, prompt.Writes, lagging.Watches, lagging.Reads, lagging.Writes)
			return site.Expect(least > 0, "the prompt one served %+v, and the lagging one %+v", prompt, lagging)
		})
		prompt, lagging := r.Plane.Balancer.Served("/configmaps")
		t.Logf("the prompt apiserver served %+v, and the lagging one %+v", prompt, lagging)
	})
}

// awaitLag waits until the lagging apiserver's cache lacks a change that the other one's has had for a time.
func (r *run) awaitLag(lag time.Duration) {
	cached := api.Query(r.subjects[0].path, "resourceVersion=0")
	r.Eventually("one apiserver to lag", func() error {
		had := r.Get(r.Cluster, cached).Version()
		clients.Rest(r.T.Context(), lag)
		has := r.Get(r.Plane.LaggingAdmin, cached).Version()
		return site.Expect(has < had, "it is at %d, and the other was at %d", has, had)
	})
}

func TestClusterWithEventsInAnEtcdOfTheirOwn(t *testing.T) {
	shape := []controlplane.Shape{controlplane.EventsBehind, controlplane.EventsAhead}[*seed%2]
	underLoad(t, setting{shape: shape, events: true}, func(r *run) {
		r.injectFaults(allFaults)
		configMaps, events := r.subjects[0].learned.version, r.subjects[1].learned.version
		if max(configMaps, events)-min(configMaps, events) < controlplane.VersionGap/2 {
			t.Errorf("ConfigMaps are at %d and Events at %d, as if one etcd had both", configMaps, events)
		}
		t.Logf("ConfigMaps are at %d, and Events at %d", configMaps, events)
	})
}

// It runs alone. Beside the fault suites, a starved apiserver misses the one-second watches that are the reference.
func TestClusterOnKinePassesTheMainEndToEndTests(t *testing.T) {
	output := endtoend.Run(t, []string{controlplane.ShapeVariable + "=" + string(controlplane.Kine)}, endtoend.Main...)
	if !strings.Contains(output, "Starting kine and") || strings.Contains(output, "Starting etcd and") {
		t.Errorf("not every control plane was on kine:\n%s", output)
	}
}
