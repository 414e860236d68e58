package certify

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509/pkix"
	"fmt"
	"net"

	certificatesv1 "k8s.io/api/certificates/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
)

// Try gets a certificate as a node would, for a key that it throws away, and says whether pods would trust that.
func (s *Signer) Try(ctx context.Context) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	subject := &pkix.Name{CommonName: "system:node:metarelay-check", Organization: []string{"system:nodes"}}
	text, err := certutil.MakeCSR(key, subject, nil, []net.IP{net.IPv4(169, 254, 20, 51)})
	if err != nil {
		return err
	}
	requests := s.Cluster.Typed.CertificatesV1().CertificateSigningRequests()
	csr, err := requests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: "metarelay-check-"}, Spec: s.specOf(text),
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	defer Remove(ctx, requests, csr) //nolint:errcheck // the cluster removes old requests too
	if err := Approve(ctx, requests, csr, "A check of the signer, whose key is thrown away."); err != nil {
		return err
	}
	signed, err := AwaitSigned(ctx, requests, csr.Name, text)
	if err != nil {
		return err
	}
	t, err := s.read(ctx)
	if err != nil {
		return err
	}
	if err := s.trustedByPods(t, signed.Status.Certificate); err != nil {
		return fmt.Errorf("pods will not trust what %s signs: %w", s.Name, err)
	}
	return nil
}
