//go:build core

package core

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/site"
)

func TestLinkIsQuietWhileTheApiserverIsDownAndCallersKeepTrying(t *testing.T) {
	// Heartbeats alone take 60 B each 12 s.
	const watches, noticeTime, period, most = 100, 10 * time.Second, 24 * time.Second, 400
	t.Parallel()
	s := site.New(t, nil, binaries)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	for i := range watches {
		s.Watch(edge.API, fmt.Sprintf("%s?fieldSelector=metadata.name%%3Dname-%d", s.Path("configmaps"), i))
	}
	s.Plane.APIServer.Kill()
	s.AwaitLog(cloud, "The apiserver is down")
	time.Sleep(noticeTime)
	before := edge.Link.Bytes()
	for began := time.Now(); time.Since(began) < period; {
		s.ExpectStatus(edge.API.Do(t.Context(), http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"new"}}`), http.StatusServiceUnavailable)
		s.ExpectStatus(edge.API.Get(t.Context(), s.Path("pods")), http.StatusServiceUnavailable)
	}
	if cost := edge.Link.Bytes() - before; cost > most {
		t.Errorf("%s take %d B, want %d at most", period, cost, most)
	}
}
