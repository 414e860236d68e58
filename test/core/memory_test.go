//go:build linux

package core

import (
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// programMiB is a generous allowance for all that is not in the memory budget: the program, and garbage.
const programMiB = 96

// expectWithinMemory checks the node's own count and the kernel's.
func expectWithinMemory(s *site.Site, edge *relay.Edge, budgetMiB float64) {
	s.T.Helper()
	peak := edge.PeakMiB()
	s.T.Logf("The edge's peak was %.0f MiB", peak)
	if !(peak <= budgetMiB+programMiB) {
		s.T.Errorf("the edge's peak was %.0f MiB, with a budget of %.0f", peak, budgetMiB)
	}
	if counted := s.Metric(edge.Admin, "metarelay_edge_memory_bytes"); counted <= 0 || counted > budgetMiB*(1<<20) {
		s.T.Errorf("the edge counts %.0f bytes against a budget of %.0f MiB", counted, budgetMiB)
	}
}

// curlFourTimes lists as curl does, which gets indented JSON. The node must answer, and not the apiserver.
func curlFourTimes(s *site.Site, edge *relay.Edge, secrets site.Bulk) {
	s.T.Helper()
	var lists errgroup.Group
	for range 4 {
		lists.Go(func() error {
			return s.ScanBulk(edge.API.With("User-Agent", "curl/8.5.0"), secrets.URI, secrets, secrets.Bytes())
		})
	}
	s.Must(lists.Wait())
	if forwarded := s.Forwarded(edge); forwarded != 0 {
		s.T.Errorf("%v lists were forwarded", forwarded)
	}
}

func TestViewLargerThanTheMemoryBudgetIsListedWithinIt(t *testing.T) {
	s, edge := newRelay(t, "--memory-budget=8Mi")
	curlFourTimes(s, edge, s.Bulk("secrets", "large", 160, 100_000))
	expectWithinMemory(s, edge, 8)
}
