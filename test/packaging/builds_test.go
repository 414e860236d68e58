//go:build packaging

package packaging

import (
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

var archs = flag.String("archs", runtime.GOARCH, "what `make dist` builds; each architecture takes minutes")

func TestDistIsStaticCheckedAndRelays(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, relay.Binaries{})
	s.Must(tools.Run(t.Context(), tools.Root(), nil, "make", "dist", "DIST="+s.Dir, "ARCHS="+strings.ReplaceAll(*archs, ",", " "), "VERSION=v1.2.3"))
	sums, err := os.ReadFile(filepath.Join(s.Dir, "SHA256SUMS"))
	s.Must(err)
	for arch := range strings.SplitSeq(*archs, ",") {
		for _, name := range []string{"metarelay-cloud-linux-" + arch, "metarelay-edge-linux-" + arch} {
			content, err := os.ReadFile(filepath.Join(s.Dir, name))
			s.Must(err)
			file, err := elf.NewFile(bytes.NewReader(content))
			s.Must(err)
			machine := map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64, "arm": elf.EM_ARM}[arch]
			if file.Machine != machine || file.Section(".interp") != nil || !bytes.Contains(sums, fmt.Appendf(nil, "%x  %s\n", sha256.Sum256(content), name)) {
				t.Errorf("%s is for another machine, not static, or not in\n%s", name, sums)
			}
		}
	}
	s.Binaries = relay.Binaries{Cloud: filepath.Join(s.Dir, "metarelay-cloud-linux-"+runtime.GOARCH), Edge: filepath.Join(s.Dir, "metarelay-edge-linux-"+runtime.GOARCH)}
	expectInstalled(s, "v1.2.3")
}

// expectInstalled runs a site's binaries away from the checkout.
func expectInstalled(s *site.Site, version string) {
	cloud := s.NewCloud("")
	edge := s.NewEdge(cloud, "edge")
	cloud.Dir, edge.Dir = s.Dir, s.Dir
	s.Start(cloud.Process)
	s.Start(edge.Process)
	expectRelay(s, edge)
	if got, err := relay.Run(s.T.Context(), edge.Path, "version"); err != nil || !strings.Contains(got, version) {
		s.T.Errorf("the version is %q, %v", got, err)
	}
}

func TestGoInstallOfACloneRelays(t *testing.T) {
	t.Parallel()
	const module = "github.com/metarelay/metarelay"
	s := site.New(t, nil, relay.Binaries{})
	clone := filepath.Join(s.Dir, "clone.git")
	s.Must(tools.Run(t.Context(), "", nil, "git", "init", "--bare", clone))
	for _, step := range [][]string{{"add", "--all"}, {"commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot"}, {"tag", "--no-sign", "v0.0.7"}} {
		s.Must(tools.Run(t.Context(), tools.Root(), nil, "git",
			append([]string{"--git-dir=" + clone, "--work-tree=.", "-c", "user.name=test", "-c", "user.email=test@example.com"}, step...)...))
	}
	settings, err := relay.Run(t.Context(), "go", "env", "GOMODCACHE", "GOPROXY")
	s.Must(err)
	cache, proxy, _ := strings.Cut(strings.TrimSpace(settings), "\n")
	// The made-up release stays out of the user's module cache, which only serves the dependencies.
	s.Must(tools.Run(t.Context(), s.Dir, []string{
		"GOBIN=" + s.Dir, "GOMODCACHE=" + filepath.Join(s.Dir, "modules"), "GOPROXY=file://" + cache + "/cache/download," + proxy, "GONOPROXY=" + module, "GOSUMDB=off",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + clone + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
	}, "go", "install", "-modcacherw", module+"/cloud/cmd/metarelay-cloud@v0.0.7", module+"/edge/cmd/metarelay-edge@v0.0.7"))
	s.Binaries = relay.Binaries{Cloud: filepath.Join(s.Dir, "metarelay-cloud"), Edge: filepath.Join(s.Dir, "metarelay-edge")}
	expectInstalled(s, "v0.0.7")
}
