//go:build core && linux

package core

import (
	"net/http"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestFullDiskHasNoEventFetchedAgainAndAgain(t *testing.T) {
	const size = 900_000
	s, edge := newRelay(t)
	maps := s.Bulk("configmaps", "watched", 1, 100)
	w := follow(s, edge.API, maps.URI)
	var roomy unix.Rlimit
	s.Must(unix.Prlimit(edge.PID(), unix.RLIMIT_FSIZE, nil, &roomy))
	s.Must(unix.Prlimit(edge.PID(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size / 2, Max: roomy.Max}, nil))
	maps.Size = size
	crossed := crossing(edge, func() {
		s.Create(maps.Collection, "%s", maps.Object(1))
		// That nothing happens cannot be awaited.
		time.Sleep(10 * time.Second)
	})
	if crossed > 2*size || len(w.Changes()) != 0 {
		t.Errorf("%d bytes crossed for an event of %d, and the watcher has %v", crossed, size, w.Changes())
	}
	s.Must(unix.Prlimit(edge.PID(), unix.RLIMIT_FSIZE, &roomy, nil))
	s.ExpectEvents(w, "ADDED "+maps.Name(1))
}

func TestListInAFormatThatIsRefusedFetchesNothing(t *testing.T) {
	s, edge := newRelay(t)
	maps := s.Bulk("configmaps", "large", 10, 100_000)
	crossed := crossing(edge, func() {
		s.ExpectStatus(edge.API.With("Accept", "text/html").Get(t.Context(), maps.URI), http.StatusNotAcceptable)
	})
	if crossed > 256_000 {
		t.Errorf("%d bytes crossed for a refusal", crossed)
	}
}
