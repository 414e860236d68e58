package authority

import (
	"bytes"
	"context"
	"crypto/x509"
	"fmt"

	certutil "k8s.io/client-go/util/cert"

	"github.com/metarelay/metarelay/internal/command"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const errOnceRevoked = Denial("this node's name was once revoked, so no certificate can take it over: use a token made with --node")

// ReadJoinCAs reads --join-ca-file.
func ReadJoinCAs(file string) ([]*x509.Certificate, error) {
	text, err := command.ReadSmallFile(file)
	if err != nil {
		return nil, fmt.Errorf("--join-ca-file: %w", err)
	}
	const begin = "-----BEGIN CERTIFICATE-----"
	all, err := certutil.ParseCertsPEM(text)
	// The parser skips what it cannot read.
	if begun := bytes.Count(text, []byte(begin)); begun > len(all) {
		return nil, fmt.Errorf("--join-ca-file: %s: only %d of its %d certificates can be read: each must be whole, with nothing else on its BEGIN and END lines, not even a byte order mark", file, len(all), begun)
	}
	if err != nil {
		return nil, fmt.Errorf("--join-ca-file: %s must have PEM, which begins with %s: %w", file, begin, err)
	}
	for _, cert := range all {
		if !cert.IsCA {
			return nil, fmt.Errorf("--join-ca-file: %s has the certificate of %q, which is no CA", file, cert.Subject)
		}
	}
	return all, nil
}

// JoinCAsReadable says why --join-ca-file, if there is one, cannot be used now.
func (a *Authority) JoinCAsReadable() error {
	if a.options.JoinCAFile == "" {
		return nil
	}
	_, err := ReadJoinCAs(a.options.JoinCAFile)
	return err
}

// ByCertificate returns the credential of a node that has proved, by TLS, to hold the key of a chain's first certificate.
func (a *Authority) ByCertificate(chain []*x509.Certificate) Credential {
	name, err := verifyNode(a.options.JoinCAFile, chain)
	return shownCertificate{name, err}
}

// verifyNode reads the file anew each time, so that a CA is added or withdrawn without a restart.
func verifyNode(caFile string, chain []*x509.Certificate) (name string, err error) {
	if caFile == "" {
		return "", Denial("this cloud admits no node by its certificate: give it --join-ca-file, or use a join token")
	}
	roots, err := ReadJoinCAs(caFile)
	if err != nil {
		return "", err
	}
	if _, err := chain[0].Verify(x509.VerifyOptions{
		Roots: poolOf(roots), Intermediates: poolOf(chain[1:]), KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}); err != nil {
		return "", Denial(fmt.Sprintf("the certificate is not a valid client's from a CA in the cloud's --join-ca-file: %.300v", err))
	}
	if name, err = protocol.NodeNameIn(chain[0]); err != nil {
		return "", Denial(err.Error())
	}
	return name, nil
}

func poolOf(certs []*x509.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	for _, cert := range certs {
		pool.AddCert(cert)
	}
	return pool
}

// shownCertificate has the name that a certificate proves, or why it proves none.
type shownCertificate struct {
	name    string
	problem error
}

func (shownCertificate) Kind() string { return "certificate" }

func (s shownCertificate) LooksValid() bool { return s.problem == nil }

// mayClaim lets a node that has lost its data directory take its name back. After a revocation
// the name is the tokens' for good: whoever was shut out can have the certificate renewed.
func (s shownCertificate) mayClaim(_ context.Context, c claim) error {
	switch {
	case s.problem != nil:
		return s.problem
	case s.name != c.name:
		return Denial(fmt.Sprintf("the certificate is for node %q, not %q", s.name, c.name))
	case c.known == nil || c.holds():
		return nil
	case nodeOf(c.known).Revoked:
		return errRevoked
	case len(c.known.Data[keyLifted]) > 0:
		return errOnceRevoked
	case c.wasDisplaced():
		// Two machines that have one certificate would take turns.
		return ErrDisplaced
	}
	return nil
}
