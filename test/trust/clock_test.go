package trust

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/tools"
)

// skewVariable has the hours by which the clock of an edge from buildSkewedEdge is ahead.
const skewVariable = "METARELAY_TEST_HOURS_AHEAD"

// buildSkewedEdge builds the edge on a standard library whose time.Now is off. Go takes the time from the kernel, past any preloaded library.
func buildSkewedEdge(t *testing.T) string {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	root, err := exec.CommandContext(t.Context(), "go", "env", "GOROOT").Output()
	must(err)
	// Go refuses an overlay of a toolchain in its module cache, unless that has another name.
	dir := t.TempDir()
	alias, patched, overlay, edge := filepath.Join(dir, "go"), filepath.Join(dir, "time.go"), filepath.Join(dir, "overlay.json"), filepath.Join(dir, "metarelay-edge")
	must(os.Symlink(strings.TrimSpace(string(root)), alias))
	original := filepath.Join(alias, "src", "time", "time.go")
	source, err := os.ReadFile(original)
	must(err)
	const reading = "\tsec, nsec, mono := runtimeNow()\n"
	if bytes.Count(source, []byte(reading)) != 1 {
		t.Fatalf("%s no longer reads the clock as this test expects", original)
	}
	source = bytes.Replace(source, []byte(reading), []byte(reading+"\tsec += skew\n"), 1)
	source = bytes.Replace(source, []byte("\t\"errors\"\n"), []byte("\t\"errors\"\n\t\"syscall\"\n"), 1)
	source = fmt.Appendf(source, "var skew = func() int64 { text, _ := syscall.Getenv(%q); hours, _ := atoi(text); return int64(hours) * 3600 }()\n", skewVariable)
	must(os.WriteFile(patched, source, 0o600))
	must(os.WriteFile(overlay, fmt.Appendf(nil, `{"Replace":{%q:%q}}`, original, patched), 0o600))
	must(tools.Run(t.Context(), tools.Root(), []string{"GOROOT=" + alias, "GOTOOLCHAIN=local", "CGO_ENABLED=0"}, filepath.Join(alias, "bin", "go"),
		"build", "-trimpath", "-ldflags=-w", "-overlay="+overlay, "-o", edge, "./edge/cmd/metarelay-edge"))
	return edge
}

func TestClockThatIsHoursOffRefusesNoKnownToken(t *testing.T) {
	skewed := buildSkewedEdge(t)
	s := newSite(t)
	cloud, secrets := s.Cloud(), s.Path("secrets")
	account, _ := s.Reader("app", "secrets")
	for _, hours := range []int{2, -2} {
		edge := s.NewEdge(cloud, fmt.Sprint("edge", hours), "--offline-token-grace=1h")
		edge.Path, edge.Env = skewed, append(edge.Env, fmt.Sprint(skewVariable, "=", hours))
		s.Start(edge.Process)
		s.AwaitOnline(edge)
		date, err := http.ParseTime(s.Get(edge.Admin, "/healthz").Header.Get("Date"))
		if off := time.Until(date).Round(time.Hour); err != nil || off != time.Duration(hours)*time.Hour {
			t.Fatalf("the edge's clock is %s ahead, not %d hours: %v", off, hours, err)
		}
		known := []string{s.PodToken(account.Name, edge.Name, edge.Name), opaqueToken(s, "user")}
		for _, token := range known {
			s.Get(edge.API.As(token), secrets)
		}
		dead := s.Reissue(known[0], time.Now().Add(-10*time.Minute))
		s.Cut(edge)
		for range 2 {
			for _, token := range append(known, s.NextPodToken(account.Name, edge.Name)) {
				s.Get(edge.API.As(token), secrets)
			}
			s.ExpectStatus(edge.API.As(dead).Get(t.Context(), secrets), http.StatusUnauthorized)
			s.Crash(edge.Process)
		}
	}
}

func TestTokenThatExpiresWhileTheApiserverIsDownOutlastsADropOfTheLink(t *testing.T) {
	s := newCluster(t)
	cloud, secrets := s.Cloud(), s.Path("secrets")
	edge := s.Edge(cloud, "edge")
	account, _ := s.Reader("app", "secrets")
	// The apiserver takes a token for a minute past its expiry, so this one has a few seconds left.
	dies := time.Now().Add(15 * time.Second)
	caller := edge.API.As(s.Reissue(account.Token, dies.Add(-time.Minute)))
	s.Get(caller, secrets)
	s.Plane.APIServer.Kill()
	s.Until("the token to die", func() bool { return time.Since(dies) > 2*time.Second })

	s.Get(caller, secrets)
	s.Cut(edge)
	s.Mend(edge)
	s.Get(caller, secrets)
	s.Crash(edge.Process)
	s.AwaitOnline(edge)
	s.Get(caller, secrets)
	s.Cut(edge)
	s.Get(caller, secrets)

	s.Start(s.Plane.APIServer)
	s.Mend(edge)
	s.AwaitCode(caller, secrets, http.StatusUnauthorized)
}
