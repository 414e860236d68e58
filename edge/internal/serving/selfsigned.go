package identity

import (
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
)

const (
	selfSignedFile = "self-signed.pem"
	// SelfSignedCertFile is the certificate alone, for clients to trust.
	SelfSignedCertFile = "self-signed.crt"
)

// ServingAddresses are the addresses that the metaserver's certificate must name.
func ServingAddresses(more ...net.IP) []net.IP {
	addresses := []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}
	for _, ip := range more {
		if ip != nil && !ip.IsUnspecified() && !slices.ContainsFunc(addresses, ip.Equal) {
			addresses = append(addresses, ip)
		}
	}
	return addresses
}

// loadServing returns nil unless the file holds a certificate for all the addresses.
func loadServing(dir *datadir.Dir, file string, addresses []net.IP) (*tls.Certificate, error) {
	text, err := dir.Read(file)
	if err != nil {
		return nil, err
	}
	pair, damaged := tls.X509KeyPair(text, text)
	if damaged == nil && !slices.ContainsFunc(addresses, func(ip net.IP) bool { return pair.Leaf.VerifyHostname(ip.String()) != nil }) {
		return &pair, nil
	}
	return nil, nil
}

// SelfSigned returns a serving certificate of the node's own, the same after each start.
func SelfSigned(dir *datadir.Dir, addresses []net.IP) (*tls.Certificate, error) {
	if pair, err := loadServing(dir, selfSignedFile, addresses); pair != nil || err != nil {
		return pair, err
	}
	request, err := NewRequest(&x509.CertificateRequest{})
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "metarelay-edge"}, DNSNames: []string{"localhost"}, IPAddresses: addresses,
		// Valid whatever the node's clock says.
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, request.key.Public(), request.key)
	if err != nil {
		return nil, err
	}
	text, err := request.encode(der)
	if err != nil {
		return nil, err
	}
	if err := dir.Write(SelfSignedCertFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})); err != nil {
		return nil, err
	}
	if err := dir.Write(selfSignedFile, text); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(text, text)
	return &pair, err
}
