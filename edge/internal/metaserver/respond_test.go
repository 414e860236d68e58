package metaserver

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/metarelay/metarelay/edge/internal/render"
)

func TestGzipIsUsedForLargeAnswersThatLeaveTheNode(t *testing.T) {
	for _, c := range []struct {
		address, accepts string
		size             int
		zipped           bool
	}{
		{"192.0.2.1", "gzip", gzipFrom + 1, true}, {"192.0.2.1", "gzip", gzipFrom, false}, {"192.0.2.1", "", gzipFrom + 1, false},
		{"127.0.0.1", "gzip", gzipFrom + 1, false}, {"169.254.20.51", "gzip", gzipFrom + 1, false},
	} {
		ctx := context.WithValue(t.Context(), http.LocalAddrContextKey, &net.TCPAddr{IP: net.ParseIP(c.address)})
		request, answer, want := httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil), httptest.NewRecorder(), bytes.Repeat([]byte("x"), c.size)
		request.Header.Set("Accept-Encoding", c.accepts)
		(&call{Server: New(Options{Registry: prometheus.NewRegistry()}), w: answer, r: request}).respond(http.StatusOK, "text/plain", render.Pieces{want[:1], want[1:]})
		var body io.Reader = answer.Body
		zipped := answer.Header().Get("Content-Encoding") == "gzip"
		if zipped {
			var err error
			if body, err = gzip.NewReader(body); err != nil {
				t.Fatal(err)
			}
		}
		if got, err := io.ReadAll(body); err != nil || zipped != c.zipped || !bytes.Equal(got, want) {
			t.Errorf("%+v: zipped is %v, with %d bytes and %v", c, zipped, len(got), err)
		}
	}
}
