//go:build release

package release

import (
	"errors"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const catchUps = "metarelay_cloud_catch_ups_total"

// checkNoDownload fails if a cloud has sent a view whole since its start, or if the node has repaired one.
func checkNoDownload(s *site.Site, cloud *relay.Cloud, edge *relay.Edge) error {
	whole := s.Metric(cloud.Admin, catchUps, `"full"`)
	errs := []error{site.Expect(whole == 0, "%v views were sent whole", whole)}
	for _, name := range []string{"metarelay_edge_divergences_total", "metarelay_edge_restores_total", "metarelay_edge_store_corruptions_total"} {
		count := s.Metric(edge.Admin, name)
		errs = append(errs, site.Expect(count == 0, "%s is %v", name, count))
	}
	return errors.Join(errs...)
}

// expectNoDownload checks that a node has caught up from what it held.
func expectNoDownload(s *site.Site, cloud *relay.Cloud, edge *relay.Edge) {
	s.T.Helper()
	s.Until("a catch-up by difference", func() bool { return s.Metric(cloud.Admin, catchUps, `"difference"`) > 0 })
	if err := checkNoDownload(s, cloud, edge); err != nil {
		s.T.Error(err)
	}
}
