package admin

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestOnlyLoopbackChangesTheLogLevel(t *testing.T) {
	handler := Handler(Options{Registry: NewRegistry("test")})
	for _, c := range []struct {
		peer, url, origin, body string
		code                    int
		level                   string
	}{
		{"192.0.2.1:1", "http://127.0.0.1/logging", "", "3", http.StatusForbidden, "0\n"},
		{"127.0.0.1:1", "http://127.0.0.1/logging", "https://example.com", "3", http.StatusForbidden, "0\n"},
		{"127.0.0.1:1", "http://example.com/logging", "", "3", http.StatusForbidden, "0\n"},
		{"127.0.0.1:1", "http://localhost/logging", "", "-1", http.StatusBadRequest, "0\n"},
		{"127.0.0.1:1", "http://localhost/logging", "", "11", http.StatusBadRequest, "0\n"},
		{"[::1]:1", "http://[::1]:2/logging?v=10", "", "", http.StatusOK, "10\n"},
		{"127.0.0.1:1", "http://localhost/logging", "", "0", http.StatusOK, "0\n"},
	} {
		request, put, got := httptest.NewRequest(http.MethodPut, c.url, strings.NewReader(c.body)), httptest.NewRecorder(), httptest.NewRecorder()
		request.RemoteAddr = c.peer
		request.Header.Set("Origin", c.origin)
		handler.ServeHTTP(put, request)
		handler.ServeHTTP(got, httptest.NewRequest(http.MethodGet, "/logging", nil))
		if put.Code != c.code || got.Body.String() != c.level {
			t.Errorf("%+v gives %d, and level %q", c, put.Code, got.Body)
		}
	}
}
