//go:build release

package release

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/fakekubelet"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestForwardingUsesOnlyWhatBothSidesHave(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		s := site.New(t, plane, relay.Binaries{Cloud: release.Cloud, Edge: today.Edge})
		edge := s.Edge(s.Cloud("--namespaces="+s.Namespace), "edge")
		expectForwardingAsReleased(s, edge, "metarelay-cloud is older than this node")

		t.Log("a watch over WebSocket needs nothing of the cloud")
		socket, err := edge.API.Dial(t.Context(), s.Path("configmaps?watch=true"))
		s.Must(err)
		go socket.Record()
		s.Until("the watch's first event", func() bool { return len(socket.Messages()) > 0 })

		s = site.New(t, plane, relay.Binaries{Cloud: today.Cloud, Edge: release.Edge})
		expectForwardingAsReleased(s, s.Edge(s.Cloud("--namespaces="+s.Namespace), "edge"), "does not relay exec")
	})
}

func expectForwardingAsReleased(s *site.Site, edge *relay.Edge, refusal string) {
	ctx, log := s.T.Context(), site.Noise("log", 2<<20)
	fakekubelet.Start(s, edge.Name, "p", http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, log) }))
	if got := s.Get(edge.API, s.Path("pods/p/log")); string(got.Body) != log {
		s.T.Errorf("the log has %d bytes of %d", len(got.Body), len(log))
	}
	_, upgrade := edge.API.Upgrade(ctx, http.MethodPost, s.Path("pods/p/exec?command=true&stdout=true"), "SPDY/3.1")
	s.ExpectStatus(upgrade, http.StatusNotImplemented, refusal)
	s.ExpectStatus(edge.API.Do(ctx, http.MethodPost, s.Path("configmaps"), strings.Repeat(" ", 4<<20)), http.StatusRequestEntityTooLarge)

	// Between today's two, this body would be a stream.
	const body = `{"metadata":{"name":"chunked"}}`
	conn, err := edge.API.With("Content-Type", "application/json").With("Transfer-Encoding", "chunked").With("Expect", "100-continue").
		Begin(ctx, http.MethodPost, s.Path("configmaps"))
	s.Must(err)
	s.Must(site.Expect(conn.Answer(http.MethodPost).Code == http.StatusContinue, "the body is not asked for"))
	fmt.Fprintf(conn, "%x\r\n%s\r\n0\r\n\r\n", len(body), body)
	s.Must(conn.Answer(http.MethodPost).Err())
	s.ExpectNames(edge.API, s.Path("configmaps"), "chunked")
}
