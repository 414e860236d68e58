// Package fakekubelet stands in for a kubelet, on loopback, as the far end of logs, exec, attach and port-forward.
package fakekubelet

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"

	"github.com/metarelay/metarelay/test/internal/site"
)

// Start makes a Node whose kubelet is a handler, and a running pod on it.
func Start(s *site.Site, node, pod string, handler http.Handler) {
	s.T.Helper()
	server := httptest.NewTLSServer(handler)
	s.T.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	_, port, _ := net.SplitHostPort(server.Listener.Addr().String()) // it has a port
	s.Create("/api/v1/nodes", `{"metadata":{"name":%q},"status":{"addresses":[{"type":"InternalIP","address":"127.0.0.1"}],
		"daemonEndpoints":{"kubeletEndpoint":{"Port":%s}}}}`, node, port)
	s.Create(s.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"containers":[{"name":"c","image":"i"}]}}`, pod, node)
	s.Patch(s.Path("pods/"+pod+"/status"), `{"status":{"phase":"Running"}}`)
}

// Raw switches to whatever protocol is asked for, and leaves the bytes to serve. The apiserver does not look at them.
func Raw(serve func(conn net.Conn)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", r.Header.Get("Upgrade"))
		serve(conn)
	})
}

// Echo is for Raw.
func Echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }
