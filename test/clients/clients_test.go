//go:build clients

package clients

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// watcher is a running client, and the lines that it should have printed so far.
type watcher struct {
	*process.Process
	s    *site.Site
	want string
}

func startWatcher(s *site.Site, client script, name, kubeconfig string) *watcher {
	p := &process.Process{Path: client.interpreter, Args: []string{client.path, kubeconfig, s.Namespace}, Log: filepath.Join(s.Dir, name+".log")}
	s.Watchover(p)
	s.Must(p.Launch())
	return &watcher{Process: p, s: s}
}

func (w *watcher) expect(lines ...string) {
	w.s.T.Helper()
	w.want += strings.Join(lines, "\n") + "\n"
	w.s.Eventually("the client's output", func() error {
		got := w.Output()
		if !strings.HasPrefix(w.want, got) {
			w.s.T.Fatalf("the client printed\n%s\nwant\n%s", got, w.want)
		}
		return site.Expect(got == w.want, "it is\n%s\nwant\n%s", got, w.want)
	})
}

func watchThroughAnOutage(t *testing.T, client script) {
	s, edge := newRelay(t)
	reader, _ := s.Reader("reader", "configmaps")
	kubeconfig := s.Kubeconfig("edge", edge.API.As(reader.Token))
	s.ConfigMap("a")
	s.ConfigMap("b")
	early := startWatcher(s, client, "early", kubeconfig)
	early.expect("LIST a b")
	s.SetValue("a", "before")
	early.expect("MODIFIED a before")

	s.Cut(edge)
	s.Delete(s.Path("configmaps/b"))
	s.SetValue("a", "during")
	s.ConfigMap("c")
	late := startWatcher(s, client, "late", kubeconfig)
	late.expect("LIST a b")
	s.AwaitMetric(edge.Admin, 2, "metarelay_edge_watchers")

	s.Mend(edge)
	for _, w := range []*watcher{early, late} {
		w.expect("DELETED b first", "MODIFIED a during", "ADDED c first")
	}
	s.SetValue("c", "after")
	for _, w := range []*watcher{early, late} {
		w.expect("MODIFIED c after")
	}
}

func TestPythonClientWatchesThroughAnOutage(t *testing.T) {
	watchThroughAnOutage(t, pythonScript(t, "watch.py"))
}

func TestNodeClientWatchesThroughAnOutage(t *testing.T) {
	watchThroughAnOutage(t, nodeScript(t, "watch.js"))
}

func TestPythonDynamicClientStartsFromTheNodesDiscovery(t *testing.T) {
	client := pythonScript(t, "discover.py")
	s, edge := newRelay(t)
	account := s.Account("app")
	crd := s.CRD("mice")
	discover := func(server api.Client) string {
		t.Helper()
		output, err := relay.Run(t.Context(), client.interpreter, client.path, s.Kubeconfig("client", server.As(account.Token)), filepath.Join(t.TempDir(), "cache"))
		s.Must(err)
		return output
	}
	s.AwaitCode(edge.API.As(account.Token), "/apis/"+crd.Group+"/v1", http.StatusOK)
	want := discover(s.Cluster)
	if !strings.Contains(want, "IoTMouse") {
		t.Fatalf("at the apiserver, the client found only %s", want)
	}

	edge.Link.Set(faultlink.Conditions{Delay: 300 * time.Millisecond})
	// The node also talks of its own accord, as about a new caller's token. A client that needs the link needs it each time.
	s.Eventually("a start without a byte on the link", func() error {
		before := edge.Link.Bytes()
		if got := discover(edge.API); got != want {
			t.Fatalf("the client found\n%s\nwant\n%s", got, want)
		}
		used := edge.Link.Bytes() - before
		return site.Expect(used == 0, "it took %d", used)
	})
	s.Cut(edge)
	if got := discover(edge.API); got != want {
		t.Errorf("offline, the client found\n%s\nwant\n%s", got, want)
	}
}
