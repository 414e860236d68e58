//go:build linux && node

// Package node tests with a real kubelet and real containers. It needs root.
package node

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net/http"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/coder/websocket"
	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	pod = "shell"
	// podScript echoes on a port, and answers each line of its input.
	podScript = `nc -ll -p 7 -e cat & echo started; while read line; do echo "heard $line"; done`
)

// The apiserver goes first, to tell a fault of the edge from one of the test or the node.
func TestKubectlReachesAPod(t *testing.T) {
	t.Parallel()
	realnode.Run(t, func(sandbox *realnode.Sandbox) {
		audit := newAuditLog(t)
		c := sandbox.StartCluster(realnode.Options{Shops: []string{"shop"}, APIServerFlags: audit.flags()})
		c.InstallCloud()
		c.InstallEdges()
		node := c.Shops[0]
		// The apiserver cannot reach a kubelet behind NAT.
		c.StartPod(c.CloudNode, pod, podScript)
		c.ConfigMap(pulseName)
		account := newOperator(c.Site)
		for _, server := range []struct {
			name string
			api.Client
		}{{"apiserver", node.Client(c.Remote)}, {"edge", node.Edge("")}} {
			t.Run(server.name, func(t *testing.T) {
				r := route{c.Site.For(t), node.Network, server.As(account.Token)}
				for _, p := range []protocol{webSocket, spdy} {
					t.Run(p.name, func(t *testing.T) { testStreams(t, r, p, audit, account.User) })
				}
				t.Run("logs", func(t *testing.T) { testFollowLogs(r.kubectl(t, webSocket)) })
				t.Run("logs by WebSocket", func(t *testing.T) { testFollowLogsByWebSocket(r.kubectl(t, webSocket)) })
			})
		}
		if links := strings.Count(node.Log(realnode.EdgeUnit), "Connected to the cloud"); links != 1 {
			t.Errorf("the link did not stay up: the edge connected %d times", links)
		}
		c.AwaitLink(node, true)
	})
}

// newOperator returns an account with just the rights that the commands need.
func newOperator(s *site.Site) site.Account {
	account := s.Account("operator")
	s.Allow(account.User, false, site.Rule("", "pods,pods/log,configmaps", site.ReadAll), site.Rule("", "pods/exec,pods/attach,pods/portforward", "get,create"))
	s.AwaitCode(s.Cluster.As(account.Token), s.Path("pods"), http.StatusOK)
	return account
}

func testStreams(t *testing.T, r route, p protocol, audit auditLog, user string) {
	for _, command := range []struct {
		name string
		test func(kubectl)
	}{{"exec", testExec}, {"attach", testAttach}, {"port-forward", testPortForward}, {"cp up", testCopyUp}, {"cp down", testCopyDown}} {
		t.Run(command.name, func(t *testing.T) {
			before := len(audit.requests(t))
			command.test(r.kubectl(t, p))
			audit.expectOnly(t, before, request{user, p.verb})
		})
	}
}

func testExec(k kubectl) {
	var stdout, stderr strings.Builder
	cmd := k.command("exec", "-i", pod, "--", "sh", "-c", "tr a-z A-Z; echo complaint >&2; exit 7")
	// tr ends only if the end of its input arrives.
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader("from the caller"), &stdout, &stderr
	err := k.network.Run(cmd)
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 7 {
		k.T.Errorf("it ended with %v, want the code 7", err)
	}
	if stdout.String() != "FROM THE CALLER" || !strings.HasPrefix(stderr.String(), "complaint\n") {
		k.T.Errorf("it printed %q, and as errors %q", &stdout, &stderr)
	}
}

func testAttach(k kubectl) {
	attach, input := k.start("attach", "-i", pod)
	for range 2 {
		line := rand.Text()
		_, err := io.WriteString(input, line+"\n")
		k.Must(err)
		k.AwaitLog(attach, "heard "+line)
	}
}

var forwarding = regexp.MustCompile(`Forwarding from (\S+) ->`)

func testPortForward(k kubectl) {
	forward, _ := k.start("port-forward", "--address=127.0.0.1", pod, ":7")
	k.Until("kubectl to listen", func() bool { return forwarding.MatchString(forward.Output()) })
	address := forwarding.FindStringSubmatch(forward.Output())[1]
	// The connections share one stream to the server.
	var connections errgroup.Group
	for range 2 {
		connections.Go(func() error { return expectEcho(k, address, noise(2<<20)) })
	}
	k.Must(connections.Wait())
}

func expectEcho(k kubectl, address string, sent []byte) error {
	conn, err := k.network.Dial(k.T.Context(), "tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(site.Patience)); err != nil {
		return err
	}
	var writing errgroup.Group
	writing.Go(func() error {
		_, err := conn.Write(sent)
		return err
	})
	got := make([]byte, len(sent))
	_, err = io.ReadFull(conn, got)
	return errors.Join(err, writing.Wait(), site.Expect(bytes.Equal(got, sent), "other bytes came back than were sent"))
}

// logLine makes the pod log a new line, and returns it.
func logLine(k kubectl) string {
	line := rand.Text()
	k.shell("echo " + line + " >/proc/1/fd/1")
	return line
}

func testFollowLogs(k kubectl) {
	logs, _ := k.start("logs", "-f", pod)
	k.AwaitLog(logs, "started")
	k.AwaitLog(logs, logLine(k))
}

// kubectl follows logs by plain HTTP, whatever its settings. Browsers and some libraries use a WebSocket.
func testFollowLogsByWebSocket(k kubectl) {
	ctx := k.patiently()
	conn, _, err := websocket.Dial(ctx, k.server.URL+k.Path("pods/"+pod+"/log?follow=true"), &websocket.DialOptions{ //nolint:bodyclose // the library closes it
		HTTPClient: k.server.HTTP, HTTPHeader: http.Header{"Authorization": {"Bearer " + k.server.Token}}, Subprotocols: []string{"binary.k8s.io"},
	})
	k.Must(err)
	defer func() { _ = conn.CloseNow() }()
	var logs string
	readUntil := func(text string) {
		for !strings.Contains(logs, text) {
			_, message, err := conn.Read(ctx)
			k.Must(err)
			logs += string(message)
		}
	}
	readUntil("started")
	readUntil(logLine(k))
}
