package nodeca

import (
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"net"
	"net/netip"
	"slices"
	"strings"

	lru "github.com/hashicorp/golang-lru/v2"
)

const (
	serviceName = "kubernetes.default.svc"
	// maxServing is far above the cluster domains that a node's pods use.
	maxServing = 16
)

var serviceNames = []string{"kubernetes", "kubernetes.default", serviceName, serviceName + ".cluster.local"}

// NamesAPIServer says whether a name is the kubernetes Service's, in any cluster domain.
func NamesAPIServer(name string) bool {
	name = strings.ToLower(name)
	return slices.Contains(serviceNames, name) || strings.HasPrefix(name, serviceName+".")
}

type servingKey struct {
	name    string
	service netip.Addr
}

// Serving makes the certificates that the edge shows under the apiserver's names.
type Serving struct {
	ca      *CA
	address netip.Addr
	made    *lru.Cache[servingKey, *tls.Certificate]
}

// Serving returns those for the address at which pods reach the edge.
func (ca *CA) Serving(address netip.Addr) *Serving {
	made, _ := lru.New[servingKey, *tls.Certificate](maxServing) // the size is valid
	return &Serving{ca, address, made}
}

// For returns a certificate for a client that has asked for a name, or for none. service is the kubernetes Service's address, if that is known.
func (s *Serving) For(name string, service netip.Addr) (*tls.Certificate, error) {
	key := servingKey{service: service}
	if name = strings.ToLower(name); NamesAPIServer(name) && !slices.Contains(serviceNames, name) {
		key.name = name
	}
	if pair, found := s.made.Get(key); found {
		return pair, nil
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "metarelay-edge"}, DNSNames: append([]string{KubeletServerName}, serviceNames...), IPAddresses: []net.IP{s.address.AsSlice()},
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	if key.name != "" {
		template.DNSNames = append(template.DNSNames, key.name)
	}
	if service.IsValid() {
		template.IPAddresses = append(template.IPAddresses, service.AsSlice())
	}
	certificate, private, err := issue(template, s.ca)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificate, private)
	if err != nil {
		return nil, err
	}
	s.made.Add(key, &pair)
	return &pair, nil
}
