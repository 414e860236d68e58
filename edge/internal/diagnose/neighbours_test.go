package diagnose

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/metarelay/metarelay/edge"
	"github.com/metarelay/metarelay/edge/internal/nodeca"
	"github.com/metarelay/metarelay/internal/checklist"
)

// newNode is the edge "shop" on a machine that has some files.
func newNode(t *testing.T, files map[string]string) *node {
	n := &node{List: &checklist.List{}, config: edge.DefaultConfig(), root: t.TempDir()}
	n.config.NodeName, n.config.LinkLocalAddress = "shop", "169.254.20.51"
	n.connect = func(_ context.Context, address string) error {
		if address == "127.0.0.1:1" {
			return syscall.ECONNREFUSED
		}
		return nil
	}
	for name, content := range files {
		if err := os.MkdirAll(filepath.Dir(n.path(name)), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(n.path(name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return n
}

func (n *node) verdicts() string {
	var all []string
	for _, f := range n.Findings {
		all = append(all, fmt.Sprint(f.Check, " ", f.Verdict))
	}
	return strings.Join(all, ", ")
}

func TestEdgecoreIsHeldAgainstTheEdgesSettings(t *testing.T) {
	const (
		pointed = "METASERVER_DUMMY_IP=169.254.20.51\x00METASERVER_DUMMY_PORT=10551\x00"
		serving = "modules: {metaManager: {metaServer: {enable: true}}}\n"
		moved   = "modules: {metaManager: {metaServer: {enable: true, server: '127.0.0.1:10553'}}}\n"
		gate    = "featureGates: {requireAuthorization: true}\n"
	)
	for what, c := range map[string]struct{ settings, environment, plain, want string }{
		"as documented":           {serving, pointed, "", "keadm ok, edgecore ok"},
		"saved on Windows":        {"\ufeff" + strings.ReplaceAll(serving, "\n", "\r\n"), pointed, "", "keadm ok, edgecore ok"},
		"without the drop-in":     {serving, "PATH=/bin\x00", "", "keadm ok, edgecore failed"},
		"one port for two":        {serving, pointed, "localhost:10550", "keadm failed, edgecore ok"},
		"a port for each":         {moved, pointed, "127.0.0.1:10550", "keadm ok, edgecore ok"},
		"a port for nobody":       {moved, pointed, "", "keadm ok, edgemesh warning, edgecore ok"},
		"not yet restarted":       {strings.Replace(moved, "10553", "1", 1), pointed, "", "keadm failed, edgecore ok"},
		"the gate":                {gate + serving, pointed, "", "keadm ok, edgecore failed"},
		"the gate, no metaserver": {gate, pointed, "127.0.0.1:10550", "keadm skipped, edgecore ok"},
		"another name":            {"modules: {edged: {hostnameOverride: depot}}", pointed, "", "edgecore failed, keadm skipped, edgecore ok"},
		"a broken file":           {"modules: secret-token", pointed, "", "edgecore failed"},
	} {
		n := newNode(t, map[string]string{
			"etc/own.yaml": c.settings, "proc/7/comm": "edgecore\n", "proc/7/cmdline": "edgecore\x00--config\x00/etc/own.yaml\x00", "proc/7/environ": c.environment,
			hostnameFile: "Shop\n",
		})
		n.config.InsecureListen = c.plain
		n.tryEdgecore(t.Context(), n.readEdgecore())
		if n.verdicts() != c.want || strings.Contains(fmt.Sprint(n.Findings), "secret-token") {
			t.Errorf("%s: got %+v, want %s", what, n.Findings, c.want)
		}
	}
}

func TestKubeletIsHeldAgainstTheEdgesSettings(t *testing.T) {
	for _, c := range []struct{ theirs, ours, want string }{
		{"/direct", "", "kubelet ok"},
		{"/direct", "/behind", "kubelet failed"},
		{"/behind", "", "kubelet failed"},
		{"/behind", "/behind", "kubelet skipped"},
	} {
		n := newNode(t, map[string]string{
			"direct": "server: https://cluster", "behind": "tls-server-name: " + nodeca.KubeletServerName,
			"proc/7/comm": "kubelet\n", "proc/7/cmdline": "kubelet\x00--kubeconfig=/overridden\x00--kubeconfig=" + c.theirs + "\x00",
		})
		n.config.KubeletKubeconfig = c.ours
		if n.tryKubelet(t.Context()); n.verdicts() != c.want {
			t.Errorf("%+v: got %+v", c, n.Findings)
		}
	}
}

func TestMachineWithoutNeighboursHasNoFindingsOnThem(t *testing.T) {
	n := newNode(t, map[string]string{"proc/7/comm": "sh\n"})
	n.tryEdgecore(t.Context(), n.readEdgecore())
	if n.tryKubelet(t.Context()); n.verdicts() != "" {
		t.Errorf("got %+v", n.Findings)
	}
}

func TestProgramThatIsOnlyNamedEdgecoreIsNoFailure(t *testing.T) {
	n := newNode(t, map[string]string{"proc/7/comm": "edgecore\n", "proc/7/cmdline": "edgecore\x00-node-name\x00example\x00"})
	if n.tryEdgecore(t.Context(), n.readEdgecore()); n.verdicts() != "edgecore skipped" {
		t.Errorf("got %+v", n.Findings)
	}
}

func TestEdgecoreWithARelativeFileAndNoNameIsTheHost(t *testing.T) {
	n := newNode(t, map[string]string{
		"srv/own.yaml": "modules: {}", "proc/7/comm": "edgecore\n", "proc/7/cmdline": "edgecore\x00--config=own.yaml\x00", hostnameFile: "depot\n",
	})
	if err := os.Symlink("/srv", n.path("proc/7/cwd")); err != nil {
		t.Fatal(err)
	}
	n.tryEdgecore(t.Context(), n.readEdgecore())
	if first := n.Findings[0]; first.Verdict != checklist.Failed || !strings.Contains(first.Detail, `it is the node "depot"`) {
		t.Errorf("got %+v", n.Findings)
	}
}
