//go:build linux

package core

import (
	"testing"

	"github.com/metarelay/metarelay/test/internal/process"
)

func TestNodeWithAReadOnlyDataDirectoryServesAndSaysSo(t *testing.T) {
	t.Parallel()
	for name, stop := range map[string]func(*process.Process) error{
		"stopped": (*process.Process).Stop,
		// The database's log is left behind, and has the latest commits.
		"killed": func(p *process.Process) error {
			p.Kill()
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, edge := newRelay(t)
			s.ConfigMap("a")
			s.Get(edge.API, s.Path("configmaps"))
			s.Must(stop(edge.Process))
			mountDataDir(s, edge, "bind,ro", edge.DataDir)
			expectServedWithComplaint(s, edge, "read-only")

			s.Secret("new")
			s.Mend(edge)
			expectSame(s, edge.API, s.Path("secrets"))
		})
	}
}
