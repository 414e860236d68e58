//go:build release

package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/tools"
)

const module = "github.com/metarelay/metarelay"

// incompatibleChanges compares the public packages under an import path in two trees. It returns a line for each break.
func incompatibleChanges(t *testing.T, before, after, importPath string) string {
	t.Helper()
	apidiff, err := tools.Find(t.Context(), "apidiff", t.Logf)
	must(t, err)
	exported := filepath.Join(t.TempDir(), "api")
	must(t, tools.Run(t.Context(), before, nil, apidiff, "-m", "-w", exported, importPath))

	var problems strings.Builder
	cmd := exec.CommandContext(t.Context(), apidiff, "-m", "-incompatible", exported, importPath)
	cmd.Dir = after
	cmd.Stderr = &problems
	changes, err := cmd.Output()
	if err != nil {
		t.Fatalf("apidiff: %v\n%s", err, &problems)
	}
	return string(changes)
}

func TestGoAPIIsCompatible(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		for _, top := range []string{"cloud", "edge", "pkg"} {
			if changes := incompatibleChanges(t, release.source, today.source, module+"/"+top); changes != "" {
				t.Errorf("%s has incompatible changes:\n%s", top, changes)
			}
		}
	})
}

func TestGoAPICheckFindsBreaksInPublicPackagesOnly(t *testing.T) {
	t.Parallel()
	tree := func(packages map[string]string) string {
		root := t.TempDir()
		must(t, os.WriteFile(filepath.Join(root, "go.mod"), []byte("module "+module+"\n"), 0o600))
		for name, declarations := range packages {
			dir := filepath.Join(root, "pkg", name)
			must(t, os.MkdirAll(dir, 0o750))
			must(t, os.WriteFile(filepath.Join(dir, "p.go"), []byte("package p\n"+declarations), 0o600))
		}
		return root
	}
	before := tree(map[string]string{"kept": "func Gone() {}; type T struct{ Retyped int }", "dropped": "", "internal/own": "func Private() {}"})
	after := tree(map[string]string{"kept": "func Added() {}; type T struct{ Retyped string }", "internal/own": ""})
	changes := incompatibleChanges(t, before, after, module+"/pkg")
	for _, want := range []string{"Gone: removed", "T.Retyped: changed", "dropped: removed"} {
		if !strings.Contains(changes, want) {
			t.Errorf("%q is not among the changes:\n%s", want, changes)
		}
	}
	if strings.Contains(changes, "Added") || strings.Contains(changes, "Private") {
		t.Errorf("a compatible change is among them:\n%s", changes)
	}
}
