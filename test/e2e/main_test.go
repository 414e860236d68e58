// Package e2e tests the real programs against a real kube-apiserver.
package e2e

import (
	"context"
	"flag"
	"log"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

var (
	seed = flag.Uint64("seed", 1, "seed of the random workloads")

	sharedPlane *controlplane.Plane
	binaries    relay.Binaries
)

func TestMain(m *testing.M) {
	flag.Parse()
	code, err := run(m)
	if err != nil {
		log.Fatal("The end-to-end tests cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "metarelay-e2e-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if binaries, err = relay.Build(context.Background(), dir); err != nil {
		return 0, err
	}
	if sharedPlane, err = controlplane.Start(context.Background(), dir, log.Printf); err != nil {
		return 0, err
	}
	defer sharedPlane.Stop()
	return m.Run(), nil
}

// compile builds packages of the module in dir, and returns the programs' directory. Called before
// a test turns parallel, it has the machine to itself, and so starves no other test's apiserver.
func compile(t *testing.T, dir, packages string) string {
	t.Helper()
	into := t.TempDir()
	if err := tools.Run(t.Context(), filepath.Join(tools.Root(), dir), nil, "go", append(relay.BuildFlags(), "-o", into+"/", packages)...); err != nil {
		t.Fatal(err)
	}
	return into
}

// newSite gives a test a namespace in the shared cluster.
func newSite(t *testing.T) *site.Site {
	t.Parallel()
	return site.New(t, sharedPlane, binaries)
}

// newCluster gives a test a cluster that it may disturb.
func newCluster(t *testing.T, apiserverFlags ...string) *site.Site {
	t.Parallel()
	return site.New(t, nil, binaries, apiserverFlags...)
}

// newRelay is the usual setting: one cloud and one edge.
func newRelay(t *testing.T, edgeFlags ...string) (*site.Site, *relay.Cloud, *relay.Edge) {
	s := newSite(t)
	cloud := s.Cloud()
	return s, cloud, s.Edge(cloud, "edge", edgeFlags...)
}

func newRandom(stream uint64) *rand.Rand { return rand.New(rand.NewPCG(*seed, stream)) }
