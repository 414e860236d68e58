//go:build linux && node

package node

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/realnode"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// protocol is what kubectl streams by.
type protocol struct {
	name       string
	webSockets bool
	// verb is what the apiserver calls its requests.
	verb string
}

var webSocket, spdy = protocol{"WebSocket", true, "get"}, protocol{"SPDY", false, "create"}

// route is a server as a caller in a node's network reaches it.
type route struct {
	*site.Site
	network *realnode.Network
	server  api.Client
}

// kubectl runs the real one for one test.
type kubectl struct {
	route
	path       string
	flags, env []string
}

func (r route) kubectl(t *testing.T, p protocol) kubectl {
	r.Site = r.For(t)
	path, err := tools.Find(t.Context(), "kubectl", t.Logf)
	r.Must(err)
	return kubectl{
		route: r, path: path,
		flags: []string{"--kubeconfig=" + r.Kubeconfig("kubectl", r.server), "--cache-dir=" + t.TempDir(), "--namespace=" + r.Namespace},
		env:   []string{fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", p.webSockets), fmt.Sprint("KUBECTL_PORT_FORWARD_WEBSOCKETS=", p.webSockets)},
	}
}

// patiently returns a context that ends a wait which is in vain.
func (k kubectl) patiently() context.Context {
	ctx, cancel := context.WithTimeout(k.T.Context(), 2*site.Patience)
	k.T.Cleanup(cancel)
	return ctx
}

func (k kubectl) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(k.patiently(), k.path, slices.Concat(k.flags, args)...)
	cmd.Env = append(os.Environ(), k.env...)
	return cmd
}

// shell runs a script in the pod, and returns what it prints.
func (k kubectl) shell(script string) string {
	k.T.Helper()
	var stdout, stderr strings.Builder
	cmd := k.command("exec", pod, "--", "sh", "-ec", script)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := k.network.Run(cmd); err != nil {
		k.T.Fatalf("%s: %v: %s", script, err, &stderr)
	}
	return stdout.String()
}

// start leaves a command running until the test ends, and returns its input too.
func (k kubectl) start(args ...string) (p *process.Process, input io.Writer) {
	k.T.Helper()
	p = &process.Process{Path: k.path, Args: slices.Concat(k.flags, args), Env: k.env, Log: filepath.Join(k.T.TempDir(), "kubectl.log")}
	p.Spawn = func(cmd *exec.Cmd) (err error) {
		if input, err = cmd.StdinPipe(); err != nil {
			return err
		}
		return k.network.Spawn(cmd)
	}
	k.Watchover(p)
	k.Must(p.Launch())
	return p, input
}
