//go:build core

package core

import (
	"net/http"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/site"
)

func TestLinkIsQuietAfterReadsThatDidNotFit(t *testing.T) {
	s, edge := newRelay(t, "--disk-budget=10Mi")
	follow(s, edge.API, s.Bulk("configmaps", "watched", 60, 100_000).URI)
	for _, more := range []site.Bulk{s.Bulk("configmaps", "more", 60, 100_000), s.Bulk("secrets", "still-more", 50, 100_000)} {
		if answer := edge.API.Get(t.Context(), more.URI); answer.Code != http.StatusOK {
			t.Errorf("%s: got %s", more.URI, answer)
		}
	}
	// That nothing happens cannot be awaited.
	if crossed := crossing(edge, func() { time.Sleep(time.Minute) }); crossed > 100_000 {
		t.Errorf("%d bytes crossed the link in a minute without a read or a change", crossed)
	}
}
