package metaserver

import (
	"bufio"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/bubble"
)

type hijackable struct {
	http.ResponseWriter
	conn net.Conn
}

func (h hijackable) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return h.conn, bufio.NewReadWriter(bufio.NewReader(h.conn), bufio.NewWriter(h.conn)), nil
}

func TestWebSocketClientMayBeQuietForEverButNotStall(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		near, far := net.Pipe()
		r := httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
		r.Header = http.Header{
			"Connection": {"Upgrade"}, "Upgrade": {"websocket"}, "Origin": {"https://localhost"},
			"Sec-Websocket-Key": {"dGhlIHNhbXBsZSBub25jZQ=="}, "Sec-Websocket-Version": {"13"},
		}
		watch := &read{call: &call{Server: New(Options{Registry: prometheus.NewRegistry()}), w: hijackable{httptest.NewRecorder(), near}, r: r}}
		client, err := watch.beginSocket(&source.Answer{Resource: nodetest.Pods}, render.Plain(r, ""), func() {})
		if client == nil {
			t.Fatal(err)
		}
		defer client.end(false)
		for range 2 {
			time.Sleep(10 * stallTimeout)
			go far.Read(make([]byte, 100)) //nolint:errcheck // the write tells
			if _, err := client.writer(true).Write([]byte("{}")); err != nil {
				t.Fatal(err)
			}
		}
		began := time.Now()
		if _, err := client.writer(true).Write([]byte("{}")); err == nil || time.Since(began) != stallTimeout {
			t.Errorf("a write that nobody took ended after %s with %v", time.Since(began), err)
		}
	})
}
