package authority

import (
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const nodeLifetime = 365 * 24 * time.Hour

// Join checks a token and returns the node's certificate, which is good for a TLS client only.
func (a *Authority) Join(ctx context.Context, token string, request protocol.JoinRequest) ([]byte, error) {
	if err := protocol.CheckNodeName(request.Node); err != nil {
		return nil, Denial(err.Error())
	}
	csr, err := x509.ParseCertificateRequest(request.CSR)
	if err != nil || csr.CheckSignature() != nil {
		return nil, Denial("the certificate request is not valid")
	}
	if err := a.checkToken(ctx, token, request.Node); err != nil {
		return nil, err
	}
	return x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: request.Node},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(nodeLifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, a.cert, csr.PublicKey, a.key)
}

// Identify returns the name of the node that has proved it holds this certificate.
func (a *Authority) Identify(cert *x509.Certificate) (string, error) {
	roots := x509.NewCertPool()
	roots.AddCert(a.cert)
	if _, err := cert.Verify(x509.VerifyOptions{Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}); err != nil || cert.IsCA {
		return "", Denial("the node's certificate has expired or is not from this cloud's CA")
	}
	return cert.Subject.CommonName, nil
}
