package serving

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/identity"
)

const (
	selfSignedFile = "self-signed.pem"
	// selfSignedCertFile is the certificate alone, for clients to trust.
	selfSignedCertFile = "self-signed.crt"
)

// load returns nil unless the file holds a certificate for all the addresses.
func (c *Certificates) load(file string) (*tls.Certificate, error) {
	text, err := c.dir.Read(file)
	if err != nil {
		return nil, err
	}
	pair, damaged := tls.X509KeyPair(text, text)
	if damaged == nil && !slices.ContainsFunc(c.addresses, func(ip net.IP) bool { return pair.Leaf.VerifyHostname(ip.String()) != nil }) {
		return &pair, nil
	}
	return nil, nil
}

// selfSigned returns a certificate of the node's own, the same after each start.
func (c *Certificates) selfSigned() (*tls.Certificate, error) {
	if pair, err := c.load(selfSignedFile); pair != nil || err != nil {
		return pair, err
	}
	key, keyPEM, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "metarelay-edge"}, DNSNames: []string{"localhost"}, IPAddresses: c.addresses,
		// Valid whatever the node's clock says.
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	if err := c.dir.Write(selfSignedCertFile, identity.CertificatePEM(der)); err != nil {
		return nil, err
	}
	return c.save(selfSignedFile, identity.CertificatePEM(der), keyPEM)
}

func (c *Certificates) save(file string, chain, key []byte) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	return &pair, c.dir.Write(file, slices.Concat(chain, []byte("\n"), key))
}
