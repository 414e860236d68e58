//go:build clients

package clients

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// script is a program, and the first of its arguments.
type script struct{ interpreter, path string }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pythonScript(t *testing.T, name string) script {
	python, err := tools.Find(t.Context(), "python", t.Logf)
	must(t, err)
	if err := tools.Run(t.Context(), "", nil, python, "-c", "import kubernetes"); err != nil {
		t.Fatalf("install the package kubernetes for %s, or micromamba to fetch both: %v", python, err)
	}
	return script{python, filepath.Join("testdata", name)}
}

// nodeScript copies the script next to a link to the packages, which is where Node looks for them.
func nodeScript(t *testing.T, name string) script {
	for _, program := range []string{"node", "npm"} {
		if _, err := exec.LookPath(program); err != nil {
			t.Fatalf("install Node.js 20 or later, with npm: %v", err)
		}
	}
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(filepath.Join("testdata", "node"))))
	must(t, os.Symlink(filepath.Join(installPackages(t), "node_modules"), filepath.Join(dir, "node_modules")))
	return script{"node", filepath.Join(dir, name)}
}

// installPackages returns a directory in the user's cache that has what the lock file pins.
func installPackages(t *testing.T) string {
	source := filepath.Join("testdata", "node")
	pins, err := os.ReadFile(filepath.Join(source, "package-lock.json"))
	must(t, err)
	cache, err := os.UserCacheDir()
	must(t, err)
	sum := sha256.Sum256(pins)
	installed := filepath.Join(cache, "metarelay", fmt.Sprintf("client-node-%x", sum[:4]))
	if _, err := os.Stat(installed); err == nil {
		return installed
	}
	t.Logf("Installing @kubernetes/client-node into %s", installed)
	must(t, os.MkdirAll(filepath.Dir(installed), 0o750))
	partial, err := os.MkdirTemp(filepath.Dir(installed), "partial-")
	must(t, err)
	defer os.RemoveAll(partial)
	must(t, os.CopyFS(partial, os.DirFS(source)))
	must(t, tools.Run(t.Context(), partial, nil, "npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"))
	// Another run may have been quicker.
	if err := os.Rename(partial, installed); !os.IsExist(err) {
		must(t, err)
	}
	return installed
}
