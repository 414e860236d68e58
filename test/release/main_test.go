//go:build release

// Package release tests that what was released keeps working with today's code. It builds
// each release from the repository's history, and learns all that it expects from that build.
package release

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"testing"

	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// releases are the released commits, oldest first.
var releases = []string{
	"a54743f4e9efc4e5291d18c35cbbc470d1fd6e98",
}

var (
	today    build
	released []build
	plane    *controlplane.Plane
)

func TestMain(m *testing.M) {
	code, err := run(context.Background(), m)
	if err != nil {
		log.Fatal("The release tests cannot run: ", err)
	}
	os.Exit(code)
}

func run(ctx context.Context, m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "metarelay-release-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	for _, commit := range releases {
		b, err := buildCommit(ctx, commit, filepath.Join(dir, commit))
		if err != nil {
			return 0, err
		}
		released = append(released, b)
	}
	binaries, err := relay.Build(ctx, dir)
	if err != nil {
		return 0, err
	}
	today = build{name: "today", source: tools.Root(), Binaries: binaries}
	var stop func()
	if plane, stop, err = startCluster(ctx, dir); err != nil {
		return 0, err
	}
	defer stop()
	return m.Run(), nil
}

// eachRelease runs a test once for each release.
func eachRelease(t *testing.T, test func(t *testing.T, release build)) {
	t.Parallel()
	for _, release := range released {
		t.Run(release.name, func(t *testing.T) {
			t.Parallel()
			test(t, release)
		})
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
