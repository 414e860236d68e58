//go:build release

package release

import (
	"crypto/x509"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestWhatTheReleaseStoredOpensWhole(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		for name, stop := range map[string]func(*process.Process) error{
			"stopped": (*process.Process).Stop,
			// The database's log is left behind, and has the latest commits.
			"killed": func(p *process.Process) error {
				p.Kill()
				return nil
			},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				in := install(site.New(t, plane, release.Binaries))
				in.upgrade(stop)
				in.expectWholeOffline()
				in.expectToResume()
				in.expectStoredRightToEnd()
				in.expectAdmissionAsBefore()
			})
		}
	})
}

// installation is a cloud and its nodes, with all that a release has stored for them.
type installation struct {
	s             *site.Site
	cloud         *relay.Cloud
	edge, revoked *relay.Edge
	callers       *callers
	// signed is edge's serving certificate. selfSignedFile is a client's copy of revoked's.
	signed         *x509.Certificate
	selfSignedFile string
	// The join tokens are unused. namedToken is for the node "spare", and fleetToken for any.
	namedToken, fleetToken string
}

// install runs a site's binaries until they have stored some of everything.
func install(s *site.Site) *installation {
	// The first node gets no signed certificate, and so keeps serving with its own.
	const noSigning = "--controllers=*,-serving-certificates"
	in := &installation{s: s, cloud: s.Cloud(noSigning, "--drain-time=0"), selfSignedFile: filepath.Join(s.Dir, "trusted.crt")}
	in.addRevokedNode()
	in.cloud.Args = slices.DeleteFunc(in.cloud.Args, func(arg string) bool { return arg == noSigning })
	s.Crash(in.cloud.Process)
	in.addNode()
	in.namedToken = cloudCommand(s, in.cloud, "token", "create", "--node="+s.NodeName("spare"))
	in.fleetToken = cloudCommand(s, in.cloud, "token", "create")
	return in
}

func (in *installation) addRevokedNode() {
	s := in.s
	in.revoked = s.Edge(in.cloud, "revoked")
	certificate, err := os.ReadFile(filepath.Join(in.revoked.DataDir, "self-signed.crt"))
	s.Must(err)
	s.Must(os.WriteFile(in.selfSignedFile, certificate, 0o600))
	cloudCommand(s, in.cloud, "node", "revoke", in.revoked.Name)
	awaitRevoked(s, in.revoked)
}

func (in *installation) addNode() {
	s := in.s
	in.edge = s.Edge(in.cloud, "edge", "--view-idle-time=50ms")
	in.signed = awaitSignedCertificate(s, in.edge)
	in.callers = newCallers(s, in.edge)
	s.Create(s.Path("resourcequotas"), `{"metadata":{"name":"first"}}`)
	s.AwaitSame(in.callers.account, s.Path("resourcequotas"))
	s.AwaitSame(in.callers.pod, s.Path("serviceaccounts"))
	s.AwaitMetric(in.edge.Admin, 2, "metarelay_edge_views", "dormant")

	// From here on views stay awake, and the node has nothing but its key to get in with.
	s.Must(in.edge.Stop())
	in.edge.Args = append(in.edge.Args, "--view-idle-time=1h", "--token=")
	s.Start(in.edge.Process)
	s.AwaitOnline(in.edge)
	in.callers.awaitServed()
	in.expectViewStates("live")
}

// expectViewStates checks the views that were in use, and the one that was dormant, without reading any.
func (in *installation) expectViewStates(inUse string) {
	in.s.T.Helper()
	awaitView(in.s, in.edge, in.s.Path("configmaps"), inUse, configMaps)
	awaitView(in.s, in.edge, in.callers.crd.Path, inUse, 2)
	awaitView(in.s, in.edge, in.s.Path("resourcequotas"), "dormant", 1)
}

// upgrade stops the release, cuts the links, and starts today's edges. No cloud runs afterwards.
func (in *installation) upgrade(stop func(*process.Process) error) {
	s := in.s
	s.Binaries = today.Binaries
	for _, edge := range []*relay.Edge{in.edge, in.revoked} {
		s.Must(stop(edge.Process))
		edge.Link.Cut()
		edge.Path = today.Edge
		s.Start(edge.Process)
	}
	s.Must(stop(in.cloud.Process))
	in.cloud.Path = today.Cloud
}

func (in *installation) expectWholeOffline() {
	s := in.s
	in.expectViewStates("stale")
	in.expectSameCertificates()
	// Only the stored keys of the cluster can vouch for a token that is made now.
	rotated := in.edge.API.As(s.NextPodToken("pod", "mine"))
	s.Must(difference(s.Get(rotated, s.Path("serviceaccounts")), s.Get(s.Cluster, s.Path("serviceaccounts"))))
	in.callers.expectServed("offline, at the first start")
	s.Crash(in.edge.Process)
	in.callers.expectServed("offline, at the second start")
	awaitView(s, in.edge, s.Path("resourcequotas"), "dormant", 1)
}

func (in *installation) expectSameCertificates() {
	in.s.T.Helper()
	shown, err := servingCertificate(in.s, in.edge, in.s.Plane.CAFile)
	in.s.Must(err)
	if !shown.Equal(in.signed) {
		in.s.T.Error("the node has another serving certificate")
	}
	_, err = servingCertificate(in.s, in.revoked, in.selfSignedFile)
	in.s.Must(err)
}

// expectToResume brings the node online. No caller reads at first, so that the stored grants alone carry the views.
func (in *installation) expectToResume() {
	s := in.s
	s.ConfigMap("later")
	s.Delete(in.callers.crd.Path + "/white")
	s.Create(s.Path("resourcequotas"), `{"metadata":{"name":"later"}}`)
	s.Start(in.cloud.Process)
	before := in.edge.Link.Bytes()
	s.Mend(in.edge)
	awaitView(s, in.edge, s.Path("configmaps"), "live", configMaps+1)
	awaitView(s, in.edge, in.callers.crd.Path, "live", 1)
	s.AwaitMetric(in.edge.Admin, 0, "metarelay_edge_views", "stale")
	if crossed, held := in.edge.Link.Bytes()-before, int64(configMaps*configMapSize); crossed > held/4 {
		s.T.Errorf("%d bytes crossed the link, for a node that held %d", crossed, held)
	}

	s.Cut(in.edge)
	in.callers.expectServed("offline, after today's cloud has seen the stored grants")
	s.ExpectNames(in.callers.account, s.Path("resourcequotas"), "first")
	s.Mend(in.edge)
	s.AwaitSame(in.callers.account, s.Path("resourcequotas"))
	in.callers.awaitServed()
	expectNoDownload(s, in.cloud, in.edge)
	in.expectSameCertificates()
}

func (in *installation) expectStoredRightToEnd() {
	s := in.s
	w := s.Watch(in.callers.watcher, s.Path("limitranges"))
	s.Delete(in.callers.watcherBinding)
	s.Until("the watch to end with its right", w.Ended)
	s.ExpectStatus(in.callers.watcher.Get(s.T.Context(), s.Path("limitranges?watch=true")), http.StatusForbidden)
}

// expectAdmissionAsBefore checks the cloud's Secrets: who may join, whose name is taken, and who stays out.
func (in *installation) expectAdmissionAsBefore() {
	s := in.s
	awaitNodeState(s, in.cloud, in.edge, "online")
	awaitNodeState(s, in.cloud, in.revoked, "revoked")
	in.revoked.Link.Mend()
	awaitRevoked(s, in.revoked)

	if listed := cloudCommand(s, in.cloud, "token", "list"); !strings.Contains(listed, s.NodeName("spare")) {
		s.T.Errorf("the unused token is not among\n%s", listed)
	}
	in.expectJoinRefused("other", in.namedToken, s.NodeName("spare"))
	in.expectJoinRefused("edge", in.fleetToken, "already joined")
	in.expectJoinRefused("revoked", in.fleetToken, "revoked")
	s.Edge(in.cloud, "spare", "--token="+in.namedToken)
	s.Edge(in.cloud, "newcomer", "--token="+in.fleetToken)
}

// expectJoinRefused checks that a new machine cannot join under a name, and is told why.
func (in *installation) expectJoinRefused(name, token, reason string) {
	s := in.s
	s.T.Helper()
	edge := s.NewEdge(in.cloud, name, "--token="+token, "--data-dir="+s.T.TempDir())
	edge.Log = filepath.Join(s.Dir, "refused-"+name+".log")
	s.Must(edge.Launch())
	if code := edge.Wait(site.Patience); code != 1 || !strings.Contains(edge.Tail(1), reason) {
		s.T.Errorf("joining as %q ended with %d, want a refusal that says %q:\n%s", name, code, reason, edge.Output())
	}
}
