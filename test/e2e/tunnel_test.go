package e2e

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/fakekubelet"
	"github.com/metarelay/metarelay/test/internal/site"
)

const spdy = "SPDY/3.1"

func execPath(s *site.Site) string { return s.Path("pods/p/exec?command=cat&stdin=true&stdout=true") }

// openTunnel returns a connection to a kubelet that echoes, once that has.
func openTunnel(s *site.Site, c api.Client) *api.Conn {
	s.T.Helper()
	conn, answer := c.Upgrade(s.T.Context(), http.MethodPost, execPath(s), spdy)
	s.Must(site.Expect(answer.Code == http.StatusSwitchingProtocols, "the upgrade got %s", answer))
	expectEcho(s, conn, "hello")
	return conn
}

func expectEcho(s *site.Site, conn io.ReadWriter, text string) {
	s.T.Helper()
	go func() { _, _ = io.WriteString(conn, text) }()
	got := make([]byte, len(text))
	_, err := io.ReadFull(conn, got)
	s.Must(errors.Join(err, site.Expect(string(got) == text, "the echo is %.80q, not %.80q", got, text)))
}

func expectEnd(s *site.Site, conn io.Reader) {
	s.T.Helper()
	_, err := io.Copy(io.Discard, conn)
	s.Must(site.Expect(!errors.Is(err, os.ErrDeadlineExceeded), "the connection did not end"))
}

func TestKubectlExecsAttachesAndForwardsPorts(t *testing.T) {
	s, _, edge := newRelay(t)
	fakekubelet.Start(s, edge.Name, "p", fakekubelet.Cat())
	s.Create(s.Path("pods"), `{"metadata":{"name":"shell"},"spec":{"nodeName":%q,"containers":[{"name":"c","image":"i","stdin":true}]}}`, edge.Name)
	k, input := newKubectl(s, "edge", edge.API), site.Noise("input", 300_000)
	for _, websockets := range []bool{true, false} {
		command := func(line string) *exec.Cmd {
			cmd := k.command(strings.Fields(line)...)
			cmd.Env = append(os.Environ(), fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", websockets), fmt.Sprint("KUBECTL_PORT_FORWARD_WEBSOCKETS=", websockets))
			return cmd
		}
		for _, line := range []string{"-v=6 exec -i p -- cat", "-v=6 attach -i -q shell"} {
			var log strings.Builder
			cmd := command(line)
			cmd.Stdin, cmd.Stderr = strings.NewReader(input), &log
			output, _ := cmd.Output()
			if string(output) != input || !strings.Contains(log.String(), fmt.Sprint("exit code ", fakekubelet.ExitCode)) {
				t.Fatalf("%s gave %d bytes of %d: %s", line, len(output), len(input), &log)
			}
			// kubectl falls back to SPDY, which it asks for with a POST.
			if strings.Contains(log.String(), "POST") == websockets {
				t.Errorf("%s did not use the protocol that it should: %s", line, &log)
			}
		}

		forward := command("port-forward --address=127.0.0.1 p :80")
		output, err := forward.StdoutPipe()
		s.Must(errors.Join(err, forward.Start()))
		line, err := bufio.NewReader(output).ReadString('\n')
		s.Must(err)
		conn, err := net.Dial("tcp", regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(line))
		s.Must(err)
		expectEcho(s, conn, input)
		_, _, _ = conn.Close(), forward.Process.Kill(), forward.Wait()
	}
}

func TestTunnelIsTheCallersAndEndsWithTheLinkOrEitherProgram(t *testing.T) {
	s := newSite(t)
	cloud := s.CloudAs(s.Plane.Kubeconfig, "--namespaces="+s.Namespace)
	edge := s.Edge(cloud, "edge")
	fakekubelet.Start(s, edge.Name, "p", fakekubelet.Raw(fakekubelet.Echo))
	ctx, nobody := t.Context(), s.Account("nobody")

	t.Log("refusals are the apiserver's")
	for _, c := range []struct {
		as   func(api.Client) api.Client
		uri  string
		code int
	}{
		{func(c api.Client) api.Client { return c.As(nobody.Token) }, execPath(s), http.StatusForbidden},
		{func(c api.Client) api.Client { return c.As("") }, execPath(s), http.StatusForbidden},
		{func(c api.Client) api.Client { return c.As("wrong") }, execPath(s), http.StatusUnauthorized},
		{func(c api.Client) api.Client { return c.With("Impersonate-User", "ann") }, execPath(s), http.StatusForbidden},
		{func(c api.Client) api.Client { return c }, s.Path("pods/absent/attach?stdout=true"), http.StatusNotFound},
	} {
		_, got := c.as(edge.API).Upgrade(ctx, http.MethodPost, c.uri, spdy)
		_, want := c.as(s.Cluster).Upgrade(ctx, http.MethodPost, c.uri, spdy)
		if err := difference(got, want); err != nil || got.Code != c.code {
			t.Errorf("%s got %s, want %d: %v", c.uri, got, c.code, err)
		}
	}
	s.ExpectStatus(edge.API.Do(ctx, http.MethodPost, execPath(s), ""), http.StatusBadRequest, "Upgrade request required")
	_, outside := edge.API.Upgrade(ctx, http.MethodPost, "/api/v1/namespaces/default/pods/p/exec", spdy)
	s.ExpectStatus(outside, http.StatusForbidden, "--namespaces")

	t.Log("the plain endpoint is the node")
	node := "system:node:" + edge.Name
	_, refused := edge.Plain.Upgrade(ctx, http.MethodPost, execPath(s), spdy)
	s.ExpectStatus(refused, http.StatusForbidden, node)
	s.Allow(node, false, site.Rule("", "pods/exec", "create"))
	s.Until("the node's right", func() bool { return edge.Plain.Do(ctx, http.MethodPost, execPath(s), "").Code == http.StatusBadRequest })
	plain := openTunnel(s, edge.Plain)
	s.Must(plain.CloseWrite())
	expectEnd(s, plain)

	t.Log("the link drops")
	conn := openTunnel(s, edge.API)
	s.Cut(edge)
	expectEnd(s, conn)
	_, offline := edge.API.Upgrade(ctx, http.MethodPost, execPath(s), spdy)
	s.ExpectStatus(offline, http.StatusServiceUnavailable, "no link")
	s.Mend(edge)

	t.Log("each program stops cleanly")
	conn = openTunnel(s, edge.API)
	s.Must(edge.Stop())
	expectEnd(s, conn)
	s.Start(edge.Process)
	s.AwaitOnline(edge)
	conn = openTunnel(s, edge.API)
	s.Must(cloud.Stop())
	expectEnd(s, conn)
}
