package serving

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
)

const (
	selfSignedFile = datadir.SelfSignedKey
	// selfSignedCertFile is the certificate alone, for clients to trust.
	selfSignedCertFile = "self-signed.crt"
)

func covers(cert *x509.Certificate, addresses []net.IP) bool {
	return !slices.ContainsFunc(addresses, func(ip net.IP) bool { return cert.VerifyHostname(ip.String()) != nil })
}

// parseFor returns nil unless the text has a key and its certificate for all the addresses.
func parseFor(text []byte, addresses []net.IP) *tls.Certificate {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil || !covers(pair.Leaf, addresses) {
		return nil
	}
	return &pair
}

// selfSigned returns a certificate of the node's own, the same after each start.
func selfSigned(dir *datadir.Dir, addresses []net.IP) (*tls.Certificate, error) {
	text, err := dir.Read(selfSignedFile)
	if pair := parseFor(text, addresses); pair != nil || err != nil {
		return pair, err
	}
	key, keyPEM, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "metarelay-edge"}, DNSNames: []string{"localhost"}, IPAddresses: addresses,
		// Valid whatever the node's clock says.
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	text = slices.Concat(identity.CertificatePEM(der), keyPEM)
	if err := errors.Join(dir.Write(selfSignedCertFile, identity.CertificatePEM(der)), dir.Write(selfSignedFile, text)); err != nil {
		klog.ErrorS(err, "Cannot store the self-signed certificate; the next start will have another")
	}
	return parseFor(text, nil), nil
}
