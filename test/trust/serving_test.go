package trust

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/simnode"
	"github.com/metarelay/metarelay/test/internal/site"
)

// served returns the certificate that an edge shows.
func served(s *site.Site, edge *relay.Edge) *x509.Certificate {
	s.T.Helper()
	conn, err := (&tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}).DialContext(s.T.Context(), "tcp", strings.TrimPrefix(edge.API.URL, "https://"))
	s.Must(err)
	defer conn.Close()
	return conn.(*tls.Conn).ConnectionState().PeerCertificates[0] //nolint:forcetypeassert // the dialer says so
}

func awaitSignedBy(s *site.Site, edge *relay.Edge, caFile string) {
	s.T.Helper()
	roots, err := certutil.NewPool(caFile)
	s.Must(err)
	s.Eventually("a certificate from "+caFile, func() error {
		_, err := served(s, edge).Verify(x509.VerifyOptions{Roots: roots, DNSName: "localhost"})
		return err
	})
}

// startSigner also publishes the CA to pods.
func startSigner(s *site.Site) *process.Process {
	signer, err := s.Plane.ControllerManager(s.T.Context(), s.Dir, s.Cluster, "csrsigning,root-ca-cert-publisher")
	s.Must(err)
	signer.Args = append(signer.Args, "--root-ca-file="+s.Plane.CAFile)
	s.Watchover(signer)
	s.Must(signer.Launch())
	return signer
}

func TestNodeGetsANewCertificateWhenItsClusterOrItsCAChanges(t *testing.T) {
	old := newCluster(t)
	oldSigner := startSigner(old)
	tokenFile := filepath.Join(old.Dir, "token")
	oldCloud := old.Cloud()
	old.Must(os.WriteFile(tokenFile, []byte(old.Command(oldCloud, "token", "create")), 0o600))
	edge := old.Edge(oldCloud, "edge", "--token-file="+tokenFile)
	awaitSignedBy(old, edge, old.Plane.CAFile)
	oldSigner.Kill()
	old.Plane.Stop()

	s := site.New(t, nil, binaries)
	signer := startSigner(s)
	// Its kubeconfig has no CA, so only what pods are given tells of a change.
	cloud := s.CloudAs(s.Kubeconfig("cloud", s.Cluster))
	s.Must(os.WriteFile(tokenFile, []byte(s.Command(cloud, "token", "create")), 0o600))
	edge.Link.Retarget(cloud.Address)
	edge.Link.Drop()
	awaitSignedBy(s, edge, s.Plane.CAFile)

	signer.Kill()
	s.Must(s.Plane.RotateCA())
	s.Must(signer.Launch())
	awaitSignedBy(s, edge, s.Plane.CAFile)

	// Neither a restart nor a new connection costs another.
	current := served(s, edge)
	s.Crash(cloud.Process)
	s.Crash(edge.Process)
	s.AwaitOnline(edge)
	s.Get(edge.API.As(s.Cluster.Token), s.Path("configmaps"))
	if requests := s.Get(s.Cluster, csrs).Get("items.#").Int(); requests != 0 || !served(s, edge).Equal(current) {
		t.Errorf("the node has asked again: there are %d requests", requests)
	}
}

const csrs = "/apis/certificates.k8s.io/v1/certificatesigningrequests"

// awaitRequest returns the approved request that waits for a signer.
func awaitRequest(s *site.Site, signer string) (request *x509.CertificateRequest) {
	s.T.Helper()
	s.Eventually("an approved request for "+signer, func() error {
		csr := s.Get(s.Cluster, csrs+"?fieldSelector=spec.signerName%3D"+signer).Get("items.0")
		if csr.Get("status.conditions.0.type").Str != "Approved" {
			return errors.New("there is none")
		}
		text, err := base64.StdEncoding.DecodeString(csr.Get("spec.request").Str)
		s.Must(err)
		block, _ := pem.Decode(text)
		request, err = x509.ParseCertificateRequest(block.Bytes)
		return err
	})
	return request
}

func TestSignerIsASettingAndLoopbackCanBeLeftOut(t *testing.T) {
	s := newSite(t)
	signer := s.Namespace + ".example.com/app-serving"
	cloud := s.Cloud("--serving-signer=" + signer)
	edge := s.Edge(cloud, "edge")
	if request := awaitRequest(s, signer); !slices.Contains(request.DNSNames, "localhost") {
		t.Errorf("the request is for %v", request.DNSNames)
	}

	s.Must(cloud.Stop())
	s.Do(s.Cluster, http.MethodDelete, csrs+"?fieldSelector=spec.signerName%3D"+signer, "")
	cloud.Args = append(cloud.Args, "--serving-omit-loopback")
	s.Start(cloud.Process)
	s.AwaitLog(edge, "as the cloud has --serving-omit-loopback")
	s.ExpectNames(s.Cluster, csrs+"?fieldSelector=spec.signerName%3D"+signer, "")

	node := s.SimulatedNode(cloud, "simulated")
	for _, refused := range []x509.CertificateRequest{{DNSNames: []string{"localhost"}}, {IPAddresses: []net.IP{net.IPv6loopback}}, {IPAddresses: []net.IP{net.IPv4(127, 9, 9, 9)}}} {
		refused.Subject = pkix.Name{CommonName: "system:node:" + s.NodeName("simulated"), Organization: []string{"system:nodes"}}
		_, csr, err := simnode.NewCSR(&refused)
		s.Must(err)
		if err := node.Ask(t.Context(), &protocol.Certify{CSR: csr}, func(protocol.Frame) bool { return false }); err == nil || !strings.Contains(err.Error(), "--serving-omit-loopback") {
			t.Errorf("a request for %v %v got %v", refused.DNSNames, refused.IPAddresses, err)
		}
	}
}

func TestOperatorsOwnCertificateIsServedAndReloaded(t *testing.T) {
	s := newSite(t)
	certFile, keyFile := filepath.Join(s.Dir, "tls.crt"), filepath.Join(s.Dir, "tls.key")
	write := func(host string) {
		cert, key, err := certutil.GenerateSelfSignedCertKey(host, nil, nil)
		s.Must(err)
		asOnWindows := "\ufeff" + strings.ReplaceAll(string(cert), "\n", "\r\n")
		s.Must(errors.Join(os.WriteFile(certFile, []byte(asOnWindows), 0o600), os.WriteFile(keyFile, key, 0o600)))
	}
	edge := s.NewEdge(s.Cloud(), "edge", "--tls-cert-file="+certFile, "--tls-private-key-file="+keyFile)
	if err := edge.Start(t.Context()); err == nil || !strings.Contains(err.Error(), "--tls-cert-file: open "+certFile) {
		t.Fatalf("a start without the files gives %v", err)
	}
	write("first.example.com")
	s.Start(edge.Process)
	s.Must(served(s, edge).VerifyHostname("first.example.com"))

	s.Must(os.WriteFile(keyFile, []byte("half written"), 0o600))
	s.AwaitLog(edge, "Keeping the serving certificate that is in use")
	s.Must(served(s, edge).VerifyHostname("first.example.com"))
	write("second.example.com")
	s.Eventually("the new certificate", func() error { return served(s, edge).VerifyHostname("second.example.com") })
}
