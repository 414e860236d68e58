//go:build linux

package core

import (
	"fmt"
	"net/url"
	"strings"
	"testing"
	"time"
)

// The time is the edge's processor time, which a busy machine does not stretch. Comparing each term with each takes ten times the bound.
func TestSelectorOf8000TermsCostsLittle(t *testing.T) {
	t.Parallel()
	for name, selector := range map[string]struct{ parameter, term string }{
		"labels": {"labelSelector", "key-%d!=value"},
		"values": {"labelSelector", "key!=value-%d"},
		"fields": {"fieldSelector", "metadata.name!=name-%d"},
	} {
		t.Run(name, func(t *testing.T) {
			s, edge := newRelay(t)
			s.ConfigMap("a")
			terms := make([]string, 8000)
			for i := range terms {
				terms[i] = fmt.Sprintf(selector.term, i)
			}
			uri := s.Path("configmaps?" + selector.parameter + "=" + url.QueryEscape(strings.Join(terms, ",")))
			used := edge.CPUDuring(func() {
				for range 2 {
					if list := edge.API.Get(t.Context(), uri); list.Get("items.0.metadata.name").Str != "a" {
						t.Fatalf("got %s", list)
					}
				}
			})
			t.Logf("Two reads took %s of the edge's processor time", used)
			if used > 500*time.Millisecond {
				t.Error("that is too long")
			}
		})
	}
}
