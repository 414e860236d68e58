package trust

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// fleet is a cloud that trusts the cluster's CA for joins.
type fleet struct {
	*site.Site
	cloud       *relay.Cloud
	caFile, pin string
}

func newFleet(t *testing.T) *fleet {
	f := &fleet{Site: newSite(t)}
	ca, err := os.ReadFile(f.Plane.CAFile)
	f.Must(err)
	// As an editor on Windows saves it.
	f.caFile = f.write("join-ca.crt", []byte("\ufeff"+strings.ReplaceAll(string(ca), "\n", "\r\n")))
	f.cloud = f.Cloud("--join-ca-file=" + f.caFile)
	f.pin = strings.TrimSpace(f.Command(f.cloud, "ca", "pin"))
	return f
}

func (f *fleet) write(name string, content []byte) string {
	file := filepath.Join(f.Dir, name)
	f.Must(os.WriteFile(file, content, 0o600))
	return file
}

// kubeletFile writes a new certificate and its key, as a kubelet keeps them.
func (f *fleet) kubeletFile(name string, end time.Time) string {
	pair, err := f.Plane.NodeCertificate(f.NodeName(name), end)
	f.Must(err)
	return f.write(name+".pem", pair)
}

// newEdge has neither a name nor a token, and a data directory of its own.
func (f *fleet) newEdge(certFile string, flags ...string) *relay.Edge {
	preset := []string{"--token=", "--node-name=", "--data-dir=" + f.T.TempDir(), "--cloud-ca-pin=" + f.pin, "--join-cert-file=" + certFile}
	edge := f.NewEdge(f.cloud, "any", append(preset, flags...)...)
	edge.Log = filepath.Join(f.T.TempDir(), "edge.log")
	return edge
}

func (f *fleet) expectJoin(edge *relay.Edge, name string) {
	f.T.Helper()
	f.Start(edge.Process)
	f.AwaitOnline(edge)
	if got := f.Get(edge.Admin, "/status").Get("node").Str; got != f.NodeName(name) {
		f.T.Errorf("the node is %q, want %q", got, f.NodeName(name))
	}
}

func (f *fleet) expectRefusal(edge *relay.Edge, cause string) {
	f.T.Helper()
	f.Must(edge.Launch())
	if code := edge.Wait(site.Patience); code != 1 || !strings.Contains(edge.Output(), cause) {
		f.T.Errorf("the edge exits with %d, and should say %q:\n%s", code, cause, edge.Tail(5))
	}
}

var nextMonth = time.Now().AddDate(0, 1, 0)

func TestNodeJoinsWithItsKubeletsCertificateAndNeedsItOnlyForThat(t *testing.T) {
	f := newFleet(t)
	f.Node(f.NodeName("a"))
	file := f.kubeletFile("a", nextMonth)
	// A token that is left over must not be in the way.
	first := f.newEdge(file, fmt.Sprintf("--token=%s.%012d.%032d", f.pin, 0, 0))
	f.expectJoin(first, "a")
	f.Get(first.Plain, site.NodePath(f.NodeName("a")))

	f.Must(os.Remove(file))
	first.Kill()
	f.expectJoin(first, "a")

	// The data directory is lost, and the certificate has been rotated. The old machine must not take the name back.
	second := f.newEdge(f.kubeletFile("a", nextMonth))
	f.expectJoin(second, "a")
	f.Until("the first to be turned away", func() bool {
		return strings.Count(f.Get(first.Admin, "/status").Get("link.problem").Str, "another key has joined") == 2
	})
	f.AwaitOnline(second)
}

func TestCertificateAdmitsNothingButItsOwnName(t *testing.T) {
	f := newFleet(t)
	good, asOther := f.kubeletFile("a", nextMonth), "--node-name="+f.NodeName("b")
	f.expectRefusal(f.newEdge(good, asOther), "the certificate is for node")
	f.expectRefusal(f.newEdge(good, "--cloud-ca-pin="+strings.Repeat("0", 64)), "not the one that --cloud-ca-pin names")
	f.expectRefusal(f.newEdge(f.kubeletFile("expired", time.Now().Add(-time.Minute))), "has expired")
	f.expectRefusal(f.newEdge("/nowhere"), "--join-cert-file")
	for i, subject := range [][]string{{"admin", "system:masters"}, {"system:node:" + f.NodeName("b"), "staff"}, {"system:node:Shop", "system:nodes"}, {f.NodeName("b"), "system:nodes"}} {
		certFile, keyFile, err := f.Plane.ClientCertificate(fmt.Sprint(f.Namespace, i), subject[0], subject[1])
		f.Must(err)
		f.expectRefusal(f.newEdge(certFile, "--join-key-file="+keyFile, asOther), "names no node")
	}

	// The file counts without a restart.
	chain, _, err := certutil.GenerateSelfSignedCertKey("other", nil, nil)
	f.Must(err)
	f.write("join-ca.crt", chain[strings.LastIndex(string(chain), "-----BEGIN"):])
	f.expectRefusal(f.newEdge(good), "unknown authority")
	f.Must(os.Remove(f.caFile))
	if ready := f.Get(f.cloud.Admin, "/readyz"); !strings.Contains(string(ready.Body), "--join-ca-file") {
		t.Errorf("without the file, /readyz says %s", ready)
	}
	f.cloud = f.Cloud()
	f.expectRefusal(f.newEdge(good), "give it --join-ca-file")
	if listed := f.Command(f.cloud, "node", "list"); strings.Contains(listed, f.Namespace) {
		t.Errorf("a node has joined:\n%s", listed)
	}
}

func TestCertificateNeverUndoesARevocation(t *testing.T) {
	f := newFleet(t)
	tokenFile := filepath.Join(f.Dir, "token")
	edge := f.newEdge(f.kubeletFile("a", nextMonth), "--token-file="+tokenFile)
	f.expectJoin(edge, "a")
	f.Command(f.cloud, "node", "revoke", f.NodeName("a"))
	expectKeptOut(f.Site, edge)
	renewed := f.kubeletFile("a", nextMonth.Add(time.Hour))
	f.expectRefusal(f.newEdge(renewed), "was revoked")

	f.write("token", []byte(f.Command(f.cloud, "token", "create", "--node="+f.NodeName("a"))))
	f.AwaitOnline(edge)
	f.expectRefusal(f.newEdge(renewed), "was once revoked")

	if _, err := f.cloud.Command(t.Context(), "node", "revoke", f.NodeName("b")); err == nil || !strings.Contains(err.Error(), "--unjoined") {
		t.Errorf("a name that has not joined gives %v", err)
	}
	f.Command(f.cloud, "node", "revoke", "--unjoined", f.NodeName("b"))
	f.expectRefusal(f.newEdge(f.kubeletFile("b", nextMonth)), "was revoked")
}
