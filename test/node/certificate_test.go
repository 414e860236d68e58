//go:build linux && node

package node

import (
	"crypto/tls"
	"errors"
	"time"

	"github.com/metarelay/metarelay/test/internal/site"
)

const kubeletCertificate = "/var/lib/kubelet/pki/kubelet-client-current.pem"

func testCertificateRotation(s shop) {
	s.fence()
	s.ageCertificate(time.Now().AddDate(0, 0, 1))
	began := time.Now()
	s.shell("systemctl restart kubelet")
	s.awaitNewCertificate()
	s.expectUndisturbed(began, till)
}

// A long outage outlasts the kubelet's own certificate.
func testBootWithAnExpiredCertificate(s shop) {
	s.fence()
	s.cut()
	s.ageCertificate(time.Now().AddDate(0, 0, -1))
	booted := s.cyclePower()
	back := s.awaitBack(s.podsThatRan(booted), booted)
	s.mend()
	s.awaitRejoin()
	s.awaitNewCertificate()
	s.expectUndisturbed(back, till)
}

// ageCertificate gives the kubelet one that ends at some time, for its next start.
func (s shop) ageCertificate(end time.Time) {
	s.T.Helper()
	const file = "/var/lib/kubelet/pki/aged.pem"
	aged, err := s.Plane.NodeCertificate(s.Name, end)
	s.Must(errors.Join(err, s.node.WriteFile(file, aged, 0o600)))
	s.shell("ln -sf " + file + " " + kubeletCertificate)
}

// awaitNewCertificate waits until the kubelet has one from the cluster's signer, and uses it.
func (s shop) awaitNewCertificate() {
	s.T.Helper()
	s.Await("a new certificate", func() error {
		text, readErr := s.node.Shell(s.T.Context(), "cat "+kubeletCertificate)
		pair, err := tls.X509KeyPair([]byte(text), []byte(text))
		if err := errors.Join(readErr, err); err != nil {
			return errors.New("the kubelet has none")
		}
		return site.Expect(pair.Leaf.Issuer.CommonName == "test-cluster" && pair.Leaf.NotAfter.After(time.Now().AddDate(0, 6, 0)),
			"the kubelet's is from %s, and ends at %s", pair.Leaf.Issuer, pair.Leaf.NotAfter)
	})
	// The kubelet closes its connections when it has rotated.
	s.awaitRenewal()
}
