package site

import (
	"fmt"
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
)

// NodePath is that of a Node.
func NodePath(name string) string { return "/api/v1/nodes/" + name }

// Node creates a ready Node that has no kubelet, with JSON members for its labels.
func (s *Site) Node(name string, labels ...string) {
	s.T.Helper()
	const room = `{"cpu":"4","memory":"8Gi","pods":"110"}`
	labels = append(labels, fmt.Sprintf(`"kubernetes.io/hostname":%q`, name))
	s.Create("/api/v1/nodes", `{"metadata":{"name":%q,"labels":{%s}},"status":{"capacity":%s,"allocatable":%[3]s}}`, name, strings.Join(labels, ","), room)
	s.SetReady(NodePath(name), "True")
	// Admission has tainted it as not ready.
	s.Patch(NodePath(name), `{"spec":{"taints":null}}`)
}

// SetReady reports a Node's or a pod's condition Ready, as of now.
func (s *Site) SetReady(object, status string) api.Answer {
	s.T.Helper()
	now := time.Now().UTC().Format(time.RFC3339)
	return s.Patch(object+"/status", `{"status":{"conditions":[{"type":"Ready","status":%q,"lastTransitionTime":%q}]}}`, status, now)
}
