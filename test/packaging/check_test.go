//go:build packaging

package packaging

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
)

// shortLease shortens each check, which waits for a renewal.
var shortLease = []string{"--leader-elect-lease-duration=6s", "--leader-elect-renew-deadline=4s", "--leader-elect-retry-period=1s"}

func TestCloudsCheckFindsEachMistake(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	cloud := s.NewCloud("", append(shortLease, "--controllers=*,-serving-certificates")...)
	s.ExpectCheck(cloud.Process, nil, "apiserver ok", "clock ok", "identity ok", "rights ok", "replicas failed", "ca failed no metarelay-cloud has run", "certificate skipped")
	s.Start(cloud.Process)
	signing := []string{"--controllers=serving-certificates,node-status", "--wait=1m"}
	signed := &process.Process{Path: cloud.Path, Args: slices.DeleteFunc(slices.Clone(cloud.Args), func(arg string) bool { return strings.HasPrefix(arg, "--controllers") })}
	s.ExpectCheck(signed, signing, "replicas warning a replica runs with --controllers", "ca ok", "address ok", "join ok", "certificate failed has not signed")
	s.ControllerManager("csrsigning")
	s.Until("the signer", func() bool {
		return exec.CommandContext(t.Context(), cloud.Path, append([]string{"check"}, signed.Args...)...).Run() == nil
	})
	if left := site.Names(s.Get(s.Cluster, "/apis/certificates.k8s.io/v1/certificatesigningrequests")); left != "" {
		t.Errorf("the check has left the requests %s", left)
	}

	s.Account("bare")
	notPEM := s.Dir + "/ca.der"
	s.Must(os.WriteFile(notPEM, []byte{0x30, 0x82}, 0o600))
	for flag, findings := range map[string][]string{
		"--address=" + process.FreeAddress():                           {"address failed connection refused"},
		"--listen=" + process.FreeAddress():                            {"address warning no relay answers"},
		"--join-ca-file=" + notPEM:                                     {"settings failed must have PEM"},
		"--kubeconfig=/nowhere":                                        {"apiserver failed /nowhere"},
		"--kubeconfig=" + s.Kubeconfig("wrong", s.Cluster.As("wrong")): {"identity failed Unauthorized"},
		"--service-account=" + s.Namespace + "/absent":                 {"identity failed not found"},
		"--service-account=" + s.Namespace + "/bare":                   {"rights failed create tokenreviews", "rights failed get secrets", "rights warning", "ca failed forbidden"},
	} {
		s.ExpectCheck(cloud.Process, []string{flag}, findings...)
	}
}

func TestCloudsCheckGoesByTheReplicasThatRun(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	cloud := s.Cloud(append(shortLease, "--controllers=*,-serving-certificates")...)
	// The chart leaves its settings in the cluster, with no CA.
	s.InstallChart()
	s.ExpectCheck(cloud.Process, nil, "replicas ok", "join ok")
	valid, err := os.ReadFile(s.Plane.CAFile)
	s.Must(err)
	file := s.Dir + "/join-ca.crt"
	s.Must(os.WriteFile(file, valid, 0o600))
	joinCA := []string{"--join-ca-file=" + file}
	s.ExpectCheck(cloud.Process, joinCA, "replicas ok 1 running", "join failed was started without --join-ca-file")

	s.Must(cloud.Stop())
	cloud.Args = append(cloud.Args, joinCA...)
	s.Start(cloud.Process)
	s.ExpectCheck(cloud.Process, []string{"--wait=1m"}, "replicas ok", "join ok certificates")
	expired := expiredCA(s)
	s.Must(os.WriteFile(file, slices.Concat(expired, valid), 0o600))
	s.ExpectCheck(cloud.Process, nil, "join warning has expired")
	s.Must(os.WriteFile(file, expired, 0o600))

	// Its Lease outlasts it.
	cloud.Kill()
	s.ExpectCheck(cloud.Process, nil, "replicas failed", "address warning", "join failed has expired")
}

func expiredCA(s *site.Site) []byte {
	public, private, err := ed25519.GenerateKey(nil)
	s.Must(err)
	template := &x509.Certificate{IsCA: true, BasicConstraintsValid: true, NotAfter: time.Now().Add(-time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	s.Must(err)
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}
