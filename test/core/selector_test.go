//go:build linux

package core

import (
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"
)

// The same terms are read as eight selectors and as one. If each term were compared with each, the one would cost about eight times as much.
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
			costOfReadingTwice := func(terms []string) time.Duration {
				uri := s.Path("configmaps?" + selector.parameter + "=" + url.QueryEscape(strings.Join(terms, ",")))
				return edge.CPUDuring(func() {
					s.ExpectNames(edge.API, uri, "a")
					s.ExpectNames(edge.API, uri, "a")
				})
			}
			whole := costOfReadingTwice(terms)
			var apart time.Duration
			for part := range slices.Chunk(terms, len(terms)/8) {
				apart += costOfReadingTwice(part)
			}
			t.Logf("The edge's processor time is %s for one selector, and %s for its eighths", whole, apart)
			if whole > 3*apart {
				t.Error("the cost grows faster than the selector")
			}
		})
	}
}
