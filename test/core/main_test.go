// Package core tests what a node holds, what that costs, and what it says of its age, with the real programs.
// The tests that wait for long or move hundreds of megabytes have the tag "core", which `make test-core` sets.
package core

import (
	"context"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

var (
	seed = flag.Uint64("seed", 1, "seed of the damaged pages and the power cuts")

	sharedPlane *controlplane.Plane
	// binaries have no race detector, which would multiply both their memory and the tests' time.
	binaries relay.Binaries
)

func TestMain(m *testing.M) {
	flag.Parse()
	code, err := run(m)
	if err != nil {
		log.Fatal("The tests of the core cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "metarelay-core-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if binaries, err = relay.BuildPlain(context.Background(), dir); err != nil {
		return 0, err
	}
	if sharedPlane, err = controlplane.Start(context.Background(), dir, log.Printf); err != nil {
		return 0, err
	}
	defer sharedPlane.Stop()
	return m.Run(), nil
}

// newSite gives a test a namespace in the shared cluster.
func newSite(t *testing.T) *site.Site {
	t.Parallel()
	return site.New(t, sharedPlane, binaries)
}

// newQuietSite is for a test that needs the apiserver's cache to keep up within a fraction of a second. It runs before the parallel ones.
func newQuietSite(t *testing.T) *site.Site { return site.New(t, sharedPlane, binaries) }

// newCloud relays the test's namespace alone, and so does not load what the other tests create.
func newCloud(s *site.Site, flags ...string) *relay.Cloud {
	s.T.Helper()
	return s.Cloud(append(flags, "--namespaces="+s.Namespace)...)
}

// newRelay is the usual setting: one cloud and one edge.
func newRelay(t *testing.T, edgeFlags ...string) (*site.Site, *relay.Edge) {
	s := newSite(t)
	return s, s.Edge(newCloud(s), "edge", edgeFlags...)
}

func newRandom() *rand.Rand { return rand.New(rand.NewPCG(*seed, 1)) }
