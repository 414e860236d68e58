// Package nodeca is the node's own CA. Only this node's pods and kubelet trust it, so a stolen node holds nothing that another trusts.
// Its certificates are valid whatever the node's clock says.
package nodeca

import (
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
)

// CA signs for one node.
type CA struct {
	node string
	pair tls.Certificate
}

// Load reads the CA, and makes it on first use.
func Load(dir *datadir.Dir, node string) (*CA, error) {
	text, err := dir.Read(datadir.NodeCA)
	if err != nil {
		return nil, err
	}
	if pair, err := tls.X509KeyPair(text, text); err == nil {
		return &CA{node, pair}, nil
	}
	if text != nil {
		klog.ErrorS(nil, "The node's own CA is damaged. Running pods will not trust the new one until they restart", "file", dir.Path(datadir.NodeCA))
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: fmt.Sprintf("metarelay on %.50s", node)}, IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	certificate, key, err := issue(template, nil)
	if err != nil {
		return nil, err
	}
	if err := dir.Write(datadir.NodeCA, slices.Concat(certificate, key)); err != nil {
		klog.ErrorS(err, "Cannot store the node's own CA; the next start will have another")
	}
	pair, err := tls.X509KeyPair(certificate, key)
	return &CA{node, pair}, err
}

// PEM returns the CA's certificate.
func (ca *CA) PEM() []byte { return identity.CertificatePEM(ca.pair.Leaf.Raw) }

// issue returns a certificate and its new key, as PEM. Without a CA, it signs itself.
func issue(template *x509.Certificate, ca *CA) (certificate, key []byte, err error) {
	template.NotBefore, template.NotAfter = time.Unix(0, 0), time.Date(9999, time.December, 31, 0, 0, 0, 0, time.UTC)
	private, key, err := identity.NewKey()
	if err != nil {
		return nil, nil, err
	}
	parent, signer := template, private
	if ca != nil {
		parent = ca.pair.Leaf
		signer, _ = ca.pair.PrivateKey.(*ecdsa.PrivateKey)
	}
	if signer == nil {
		return nil, nil, fmt.Errorf("%s has a key that the edge did not make", datadir.NodeCA)
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, private.Public(), signer)
	return identity.CertificatePEM(der), key, err
}
