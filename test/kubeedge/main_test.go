//go:build kubeedge

// Package kubeedge tests the relay in the real CloudCore and beside the real edgecore, by the commands of docs/kubeedge.md.
package kubeedge

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

const (
	page = "docs/kubeedge.md"
	// builtVariable tells a sandbox, which runs this program again, where the programs are.
	builtVariable = "METARELAY_KUBEEDGE"
	// sharedTags are the Makefile's, with which all builds in the module share their packages.
	sharedTags = "-tags=netgo,osusergo"
	theirs     = "github.com/kubeedge/kubeedge"
)

var (
	module = filepath.Join(tools.Root(), "cloud", "cloudcore")
	// ours is what `make cloudcore` has built.
	ours = filepath.Join(tools.Root(), "bin", "cloudcore")
)

// built returns the path of one of the other programs. Those of KubeEdge's are as it has written them.
func built(name string) string { return filepath.Join(os.Getenv(builtVariable), name) }

// theirSource returns a path in KubeEdge's source.
func theirSource(name string) string { return filepath.Join(built("source"), name) }

func TestMain(m *testing.M) {
	code, err := run(m)
	if err != nil {
		log.Fatal("The tests with KubeEdge cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	if os.Getenv(builtVariable) != "" {
		return m.Run(), nil
	}
	dir, err := os.MkdirTemp("", "metarelay-kubeedge-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if err := build(context.Background(), dir); err != nil {
		return 0, err
	}
	if err := os.Setenv(builtVariable, dir); err != nil {
		return 0, err
	}
	return m.Run(), nil
}

func build(ctx context.Context, dir string) error {
	log.Print("Building KubeEdge's programs. On two cores that takes about five minutes, once")
	if err := tools.Run(ctx, tools.Root(), nil, "make", "cloudcore"); err != nil {
		return err
	}
	facts, err := relay.Run(ctx, "go", "-C", module, "list", "-m", "-f={{.Version}} {{.Dir}}", theirs)
	if err != nil {
		return err
	}
	version, source, _ := strings.Cut(strings.TrimSpace(facts), " ")
	if err := os.Symlink(source, filepath.Join(dir, "source")); err != nil {
		return err
	}
	inModule := []string{"build", sharedTags, "-ldflags=-w -X " + theirs + "/pkg/version.gitVersion=" + version, "-o", dir + "/"}
	static := []string{theirs + "/cloud/cmd/cloudcore", theirs + "/keadm/cmd/keadm", "github.com/metarelay/metarelay/cloud/cmd/metarelay-cloud"}
	if err := tools.Run(ctx, module, []string{"CGO_ENABLED=0"}, "go", append(inModule, static...)...); err != nil {
		return err
	}
	// Its SQLite is in C.
	if err := tools.Run(ctx, module, []string{"CGO_ENABLED=1"}, "go", append(inModule, theirs+"/edge/cmd/edgecore")...); err != nil {
		return err
	}
	return tools.Run(ctx, tools.Root(), []string{"CGO_ENABLED=0"}, "go", "build", "-ldflags=-w", "-o", dir+"/", "./edge/cmd/metarelay-edge", "./test/kubeedge/reader")
}

// documented returns the page's block that has some text.
func documented(s *site.Site, language, text string) string {
	s.T.Helper()
	block, err := tools.Documented(page, language, text)
	s.Must(err)
	return block
}
