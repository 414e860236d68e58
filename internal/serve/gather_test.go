package serve

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
)

func TestGatheredAnswersArriveWholeOnEitherHTTPVersion(t *testing.T) {
	want := bytes.Repeat([]byte("0123456789"), 500_001)
	for _, http2 := range []bool{false, true} {
		server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			defer Gather(r.Context())()
			if r.Context().Value(connKey{}).(*gatheringConn).answers.Load() == 0 { //nolint:forcetypeassert // a panic fails the test
				t.Error("nothing is gathered")
			}
			w.Header().Set("Content-Length", strconv.Itoa(len(want)))
			_, _ = w.Write(want)
		}))
		server.Listener, server.Config = Gathering(server.Listener, server.Config)
		server.EnableHTTP2 = http2
		server.StartTLS()
		for _, closing := range []bool{false, true} {
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, server.URL, nil)
			request.Close = closing
			response, err := server.Client().Do(request)
			if err != nil {
				t.Fatal(err)
			}
			got, err := io.ReadAll(response.Body)
			if response.Body.Close(); err != nil || !bytes.Equal(got, want) {
				t.Errorf("%s, closing %v: %d bytes, %v", response.Proto, closing, len(got), err)
			}
		}
		server.Close()
	}
}
