package main

import (
	"os/exec"
	"strings"
	"testing"
)

// Each of these would cost a small board megabytes of memory.
func TestHeavyPackagesStayOutOfTheEdge(t *testing.T) {
	output, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(output), "modernc.org/sqlite\n") {
		t.Fatalf("cannot list the imports: %v", err)
	}
	for imported := range strings.FieldsSeq(string(output)) {
		for _, heavy := range []string{
			"k8s.io/client-go/kubernetes/typed", "k8s.io/client-go/informers", "k8s.io/client-go/dynamic", "k8s.io/client-go/tools/cache", "k8s.io/client-go/rest",
			"google.golang.org/grpc", "github.com/google/cel-go", "cel.dev", "github.com/metarelay/metarelay/cloud",
		} {
			if strings.HasPrefix(imported, heavy) {
				t.Errorf("the edge imports %s", imported)
			}
		}
	}
}
