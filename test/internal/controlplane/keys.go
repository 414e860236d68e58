package controlplane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"time"

	"k8s.io/client-go/util/keyutil"
)

func (p *Plane) writeKeys(address net.IP) error {
	addresses := []net.IP{net.IPv4(127, 0, 0, 1)}
	var names []string
	if address != nil {
		addresses = append(addresses, address, net.IPv4(10, 96, 0, 1))
		names = []string{"kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local"}
	}
	accountKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	if err := p.RotateCA(); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(p.path("sa.key"), accountKey, 0o600),
		p.issue("apiserver", &x509.Certificate{
			Subject: pkix.Name{CommonName: "kube-apiserver"}, IPAddresses: addresses, DNSNames: names,
			ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		}),
	)
}

// RotateCA writes a new CA, and leaves the apiserver's certificate as it is.
func (p *Plane) RotateCA() error {
	return p.issue("ca", &x509.Certificate{Subject: pkix.Name{CommonName: "test-cluster"}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign})
}

// ClientCertificate returns the files of a certificate that the apiserver takes for a user.
func (p *Plane) ClientCertificate(file, user string, groups ...string) (certFile, keyFile string, err error) {
	err = p.issue(file, &x509.Certificate{Subject: pkix.Name{CommonName: user, Organization: groups}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}})
	return p.path(file + ".crt"), p.path(file + ".key"), err
}

// NodeCertificate returns a kubelet's certificate and key, as PEM, for the year before some time.
func (p *Plane) NodeCertificate(node string, end time.Time) ([]byte, error) {
	file := "kubelet-" + node
	if err := p.issue(file, &x509.Certificate{
		Subject: pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
		NotBefore: end.AddDate(-1, 0, 0), NotAfter: end,
	}); err != nil {
		return nil, err
	}
	certificate, certificateErr := os.ReadFile(p.path(file + ".crt"))
	key, keyErr := os.ReadFile(p.path(file + ".key"))
	return append(certificate, key...), errors.Join(certificateErr, keyErr)
}

// issue writes NAME.crt and NAME.key. A CA signs itself, and the cluster's CA all else.
func (p *Plane) issue(name string, template *x509.Certificate) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	if template.NotAfter.IsZero() {
		template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().AddDate(2, 0, 0)
	}
	signer := tls.Certificate{Leaf: template, PrivateKey: key}
	if !template.IsCA {
		if signer, err = tls.LoadX509KeyPair(p.CAFile, p.path("ca.key")); err != nil {
			return err
		}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, key.Public(), signer.PrivateKey)
	if err != nil {
		return err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	return errors.Join(err,
		os.WriteFile(p.path(name+".crt"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600),
		os.WriteFile(p.path(name+".key"), keyPEM, 0o600))
}
