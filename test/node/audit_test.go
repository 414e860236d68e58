//go:build linux && node

package node

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
)

// auditPolicy logs each stream once, before it is served.
const auditPolicy = `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
  - level: Metadata
    resources: [{resources: [pods/exec, pods/attach, pods/portforward]}]
`

// auditLog tells how streams reached the apiserver. Without it a test would pass
// when a WebSocket fails, since kubectl then turns to SPDY and does not say so.
type auditLog struct{ policy, log string }

type request struct{ user, verb string }

func newAuditLog(t *testing.T) auditLog {
	dir := t.TempDir()
	a := auditLog{filepath.Join(dir, "policy.yaml"), filepath.Join(dir, "audit.log")}
	if err := os.WriteFile(a.policy, []byte(auditPolicy), 0o600); err != nil {
		t.Fatal(err)
	}
	return a
}

func (a auditLog) flags() []string {
	return []string{"--audit-policy-file=" + a.policy, "--audit-log-path=" + a.log}
}

func (a auditLog) requests(t *testing.T) (requests []request) {
	text, err := os.ReadFile(a.log)
	if err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(string(text)) {
		requests = append(requests, request{gjson.Get(line, "user.username").Str, gjson.Get(line, "verb").Str})
	}
	return requests
}

// expectOnly checks the requests after the first so many.
func (a auditLog) expectOnly(t *testing.T, after int, want request) {
	t.Helper()
	if got := slices.Compact(a.requests(t)[after:]); !slices.Equal(got, []request{want}) {
		t.Errorf("the apiserver got the streams as %v, want only %v", got, want)
	}
}
