package relay

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// skewVariable has the hours by which the clock of an edge from BuildSkewedEdge is ahead.
const skewVariable = "METARELAY_TEST_HOURS_AHEAD"

// BuildSkewedEdge builds the edge on a standard library whose time.Now is off. Go takes the time from the kernel, past any preloaded library.
func BuildSkewedEdge(ctx context.Context, dir string) (program string, err error) {
	root, err := exec.CommandContext(ctx, "go", "env", "GOROOT").Output()
	if err != nil {
		return "", err
	}
	// Go refuses an overlay of a toolchain in its module cache, unless that has another name.
	alias, patched, overlay, edge := filepath.Join(dir, "go"), filepath.Join(dir, "time.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "metarelay-edge")
	if err := os.Symlink(strings.TrimSpace(string(root)), alias); err != nil {
		return "", err
	}
	original := filepath.Join(alias, "src", "time", "time.go")
	source, err := os.ReadFile(original)
	if err != nil {
		return "", err
	}
	const reading = "\tsec, nsec, mono := runtimeNow()\n"
	if bytes.Count(source, []byte(reading)) != 1 {
		return "", fmt.Errorf("%s no longer reads the clock as the tests expect", original)
	}
	source = bytes.Replace(source, []byte(reading), []byte(reading+"\tsec += skew\n"), 1)
	source = bytes.Replace(source, []byte("\t\"errors\"\n"), []byte("\t\"errors\"\n\t\"syscall\"\n"), 1)
	source = fmt.Appendf(source, "var skew = func() int64 { text, _ := syscall.Getenv(%q); hours, _ := atoi(text); return int64(hours) * 3600 }()\n", skewVariable)
	if err := errors.Join(os.WriteFile(patched, source, 0o600), os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace":{%q:%q}}`, original, patched), 0o600)); err != nil {
		return "", err
	}
	return edge, tools.Run(ctx, tools.Root(), []string{"GOROOT=" + alias, "GOTOOLCHAIN=local", "CGO_ENABLED=0"}, filepath.Join(alias, "bin", "go"),
		"build", "-trimpath", "-ldflags=-w", "-overlay="+overlay, "-o", edge, "./edge/cmd/metarelay-edge")
}

// Skew sets the clock so many hours ahead from the next start on. program is BuildSkewedEdge's.
func (e *Edge) Skew(program string, hours int) {
	e.Path = program
	e.Env = append(e.Env, fmt.Sprint(skewVariable, "=", hours))
}
