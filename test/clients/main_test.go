//go:build clients

// Package clients runs the official Python and Node clients against the real programs.
package clients

import (
	"context"
	"log"
	"os"
	"testing"

	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

var (
	sharedPlane *controlplane.Plane
	binaries    relay.Binaries
)

func TestMain(m *testing.M) {
	code, err := run(m)
	if err != nil {
		log.Fatal("The tests of the clients cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "metarelay-clients-")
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

func newRelay(t *testing.T) (*site.Site, *relay.Edge) {
	s := site.New(t, sharedPlane, binaries)
	return s, s.Edge(s.Cloud(), "edge")
}
