package e2e

import (
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// expectFailure checks that a program exits with 1, and says why in its last line and only there.
func expectFailure(s *site.Site, p *process.Process, cause string) {
	s.T.Helper()
	before := len(p.Output())
	s.Must(p.Launch())
	code := p.Wait(site.Patience)
	output := p.Output()[before:]
	lines := strings.Split(strings.TrimSpace(output), "\n")
	if last := lines[len(lines)-1]; code != 1 || !strings.HasPrefix(last, filepath.Base(p.Path)+": ") || !strings.Contains(last, cause) || strings.Count(output, cause) != 1 {
		s.T.Errorf("want exit code 1 and one message with %q, got %d and:\n%s", cause, code, output)
	}
}

func createToken(s *site.Site, cloud *relay.Cloud, flags ...string) string {
	s.T.Helper()
	token, err := cloud.Command(s.T.Context(), append([]string{"token", "create"}, flags...)...)
	s.Must(err)
	return token
}

func TestEachMistakeAtTheStartGivesOneClearMessage(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	good := strings.TrimSpace(createToken(s, cloud))
	flip := func(at int) string {
		return good[:at] + map[bool]string{true: "1", false: "0"}[good[at] == '0'] + good[at+1:]
	}
	taken, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	s.Must(err)
	defer taken.Close()
	file := filepath.Join(s.Dir, "a-file")
	s.Must(os.WriteFile(file, nil, 0o600))

	for _, c := range []struct{ cause, flag string }{
		{"the join token expired", "--token=" + createToken(s, cloud, "--ttl=1ms")},
		{"the join token is malformed", "--token=nonsense"},
		{"the join token is not known", "--token=" + flip(len(good)-1)},
		{"the join token is for another cloud", "--token=" + flip(0)},
		{`the join token is for node "other"`, "--token=" + createToken(s, cloud, "--node=other")},
		{"pass --token or --token-file", "--token="},
		{"--token-file: open /nowhere", "--token-file=/nowhere"},
		{"--listen: listen tcp " + taken.Addr().String() + ": bind: address already in use", "--listen=" + taken.Addr().String()},
		{"--admin-listen: listen tcp", "--admin-listen=" + taken.Addr().String()},
		{"cannot write to the data directory " + file, "--data-dir=" + file + "/data"},
		{"is not a loopback address", "--insecure-listen=0.0.0.0:0"},
		{"is no node name", "--node-name=Shop_1"},
		{"unknown flag: --clod", "--clod=x"},
	} {
		edge := s.NewEdge(cloud, "edge", c.flag)
		expectFailure(s, edge.Process, c.cause)
		if output := edge.Output(); strings.Contains(output, good[len(good)-32:len(good)-1]) {
			t.Errorf("the token is in the log: %s", output)
		}
	}

	nowhere := s.Kubeconfig("nowhere", api.New("https://"+process.FreeAddress(), "token"))
	expectFailure(s, s.NewCloud(nowhere).Process, "cannot reach the cluster at https://127.0.0.1:")
	expectFailure(s, s.NewCloud(s.Kubeconfig("stranger", s.Cluster.As("wrong"))).Process, "Unauthorized")
	expectFailure(s, s.NewCloud("/nowhere").Process, "reading the kubeconfig")
	expectFailure(s, s.NewCloud("", "--listen="+taken.Addr().String()).Process, "address already in use")
}

func TestSIGTERMStopsBothProgramsCleanly(t *testing.T) {
	s, cloud, edge := newRelay(t)
	s.ConfigMap("a")
	w := s.Watch(edge.API, s.Path("configmaps"))
	s.ExpectEvents(w, "ADDED a")
	s.Must(cloud.Stop())
	s.Must(edge.Stop())
	s.Until("the watch to end", w.Ended)
	for _, p := range []*process.Process{cloud.Process, edge.Process} {
		for line := range strings.Lines(p.Output()) {
			if line[0] != 'I' && !strings.Contains(line, "Cannot connect to the cloud") {
				t.Errorf("a clean stop logged %q", line)
			}
		}
	}
	// A node that has joined needs neither the cloud nor its token.
	edge.Args = append(edge.Args, "--token=")
	s.Start(edge.Process)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a")
	s.Must(edge.Stop())
}

func TestDefaultNamespaceAndOneCAForReplicasStartedTogether(t *testing.T) {
	s := newCluster(t)
	var replicas []*relay.Cloud
	for range 3 {
		cloud := binaries.NewCloud(s.Dir, s.Plane.Kubeconfig)
		s.Watchover(cloud.Process)
		s.Must(cloud.Launch())
		replicas = append(replicas, cloud)
	}
	for _, cloud := range replicas {
		s.Eventually("the replica", func() error { return cloud.Ready(t.Context()) })
	}
	// One identity is good for all of them only if they have one CA.
	identity := s.Join(replicas[0], "node")
	for _, cloud := range replicas {
		node, err := identity.Dial(t.Context(), cloud.Address)
		s.Must(err)
		node.Close()
	}
	s.Get(s.Cluster, "/api/v1/namespaces/metarelay-system/secrets/metarelay-ca")
}

func TestLinkNeedsACertificateAndACommonVersion(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	url := "wss://" + cloud.Address + protocol.LinkPath
	for _, c := range []struct {
		client      *http.Client
		subprotocol string
		want        int
	}{
		{api.New("", "").HTTP, protocol.Subprotocol, http.StatusUnauthorized},
		{s.Join(s.Cloud("--system-namespace="+s.Namespace), "stranger").Client(), protocol.Subprotocol, http.StatusUnauthorized},
		{s.Join(cloud, "future").Client(), "metarelay.v99", http.StatusUpgradeRequired},
	} {
		_, response, err := websocket.Dial(t.Context(), url, &websocket.DialOptions{HTTPClient: c.client, Subprotocols: []string{c.subprotocol}}) //nolint:bodyclose // Dial closes it
		if err == nil || response == nil || response.StatusCode != c.want {
			t.Errorf("got %v, want status %d", err, c.want)
		}
	}
}
