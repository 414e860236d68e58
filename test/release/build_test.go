//go:build release

package release

import (
	"archive/zip"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// build is one version of the project: the top of its source, and its programs.
type build struct {
	name, source string
	relay.Binaries
}

// buildCommit builds a commit of this repository in a new directory.
func buildCommit(ctx context.Context, commit, dir string) (build, error) {
	b := build{
		name: commit[:7], source: filepath.Join(dir, "source"),
		Binaries: relay.Binaries{Cloud: filepath.Join(dir, "metarelay-cloud"), Edge: filepath.Join(dir, "metarelay-edge")},
	}
	if err := export(ctx, commit, b.source); err != nil {
		return build{}, err
	}
	args := append(relay.BuildFlags(), "-buildvcs=false", "-o", dir+"/", "./cloud/cmd/metarelay-cloud", "./edge/cmd/metarelay-edge")
	return b, tools.Run(ctx, b.source, nil, "go", args...)
}

// export writes a commit's files into a new directory.
func export(ctx context.Context, commit, dir string) error {
	if err := tools.Run(ctx, tools.Root(), nil, "git", "cat-file", "-e", commit+"^{commit}"); err != nil {
		return fmt.Errorf("the history lacks the release %s: use a git clone, and in a shallow one run `git fetch --unshallow`: %w", commit, err)
	}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	if err := tools.Run(ctx, tools.Root(), nil, "git", "archive", "--output="+dir+".zip", commit); err != nil {
		return err
	}
	archive, err := zip.OpenReader(dir + ".zip")
	if err != nil {
		return err
	}
	defer archive.Close()
	return os.CopyFS(dir, archive)
}

func TestReleaseThatTheHistoryLacksSaysHowToGetIt(t *testing.T) {
	t.Parallel()
	_, err := buildCommit(t.Context(), strings.Repeat("1", 40), t.TempDir())
	if err == nil || !strings.Contains(err.Error(), "git fetch --unshallow") {
		t.Errorf("got %v", err)
	}
}
