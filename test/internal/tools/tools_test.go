package tools

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A machine with micromamba never builds these, so no other test there would notice.
func TestKubernetesFromSourceIsStampedWithItsRelease(t *testing.T) {
	stampOf := func(module string) string {
		pins, err := os.ReadFile(filepath.Join(Root(), "test", "tools", module, "go.sum"))
		if err != nil {
			t.Fatal(err)
		}
		return versionStamp(pins)
	}
	if got := stampOf("kubernetes"); !strings.HasPrefix(got, "-X k8s.io/component-base/version.gitVersion=v1.37.2 ") {
		t.Errorf("Kubernetes is linked with %q", got)
	}
	if got := stampOf("etcd"); got != "" {
		t.Errorf("etcd is linked with %q", got)
	}
}
