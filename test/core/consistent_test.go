package core

import (
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
)

func TestConsistentReadIsNeverFollowedByAnOlderOne(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]struct{ resource, version string }{
		"get":  {"configmaps/changed", "metadata.resourceVersion"},
		"list": {"configmaps?labelSelector=in", "items.0.metadata.resourceVersion"},
	} {
		t.Run(name, func(t *testing.T) {
			s, edge := newRelay(t, "--consistent-reads")
			uri := s.Path(read.resource)
			s.ConfigMap("changed", `"in":"yes"`)
			s.ExpectEvents(s.Watch(edge.API, s.Path("configmaps?resourceVersion=0")), "ADDED changed")
			edge.Link.Set(slowLink)
			s.Bulk("configmaps", "backlog", 50, 20_000)
			want := s.SetValue("changed", "second").Version()
			isCurrent := func(answer api.Answer) bool { return answer.Get(read.version).Uint() == want }
			if answer := s.Get(edge.API, uri); !isCurrent(answer) {
				t.Fatalf("after a write at %d, got %s", want, answer)
			}
			expectNothingOlder := func(when string) {
				if answer := edge.API.Get(t.Context(), uri); answer.Code != http.StatusServiceUnavailable && !isCurrent(answer) {
					t.Errorf("%s, after an answer at %d, got one at %s: %.100s", when, want, answer.Get(read.version), answer)
				}
			}
			s.Cut(edge)
			expectNothingOlder("offline")
			s.Crash(edge.Process)
			expectNothingOlder("after a crash")
		})
	}
}

func TestConsistentReadOfACurrentViewIsRepeatedOffline(t *testing.T) {
	s, edge := newRelay(t, "--consistent-reads")
	s.ConfigMap("a")
	expectSame(s, edge.API, s.Path("configmaps"))
	s.SetValue("a", "second")
	expectSame(s, edge.API, s.Path("configmaps"))
	crashOffline(s, edge)
	expectSame(s, edge.API, s.Path("configmaps"))
}
