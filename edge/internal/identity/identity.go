// Package identity owns the node's key and certificate for the link, and what it
// takes for the cloud. They are files beside the database, so they survive its loss.
package identity

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"

	"k8s.io/client-go/util/keyutil"

	"github.com/metarelay/metarelay/edge/internal/datadir"
)

const (
	// keyFile is written before the first join, so a node whose answer was lost asks again as the same node.
	keyFile = datadir.NodeKey
	// certFile holds the node's certificate and the cloud's CA.
	certFile = "node.crt"
)

// ErrDamaged means that the node has joined, but cannot prove it.
var ErrDamaged = errors.New("the node's identity is damaged")

// Node is the identity of a node that has joined.
type Node struct {
	Certificate tls.Certificate
	CA          *x509.Certificate
}

// Load returns nil if the node has not joined.
func Load(dir *datadir.Dir, name string) (*Node, error) {
	chain, err := dir.Read(certFile)
	if err == nil && chain == nil {
		return nil, nil
	}
	var node *Node
	if err == nil {
		node, err = parse(dir, chain)
	}
	if err != nil {
		return nil, fmt.Errorf("%w (%s or %s: %w): it needs a new join token", ErrDamaged, dir.Path(certFile), keyFile, err)
	}
	if joined := node.Certificate.Leaf.Subject.CommonName; joined != name {
		return nil, fmt.Errorf("the data directory belongs to node %q, not %q: correct --node-name or use another --data-dir", joined, name)
	}
	return node, nil
}

func parse(dir *datadir.Dir, chain []byte) (*Node, error) {
	key, err := dir.Read(keyFile)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(chain, key)
	if err != nil {
		return nil, err
	}
	if len(pair.Certificate) != 2 {
		return nil, errors.New("it lacks the CA")
	}
	ca, err := x509.ParseCertificate(pair.Certificate[1])
	pair.Certificate = pair.Certificate[:1]
	return &Node{Certificate: pair, CA: ca}, err
}

// NewKey makes a key, and returns it as PEM too.
func NewKey() (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	der, err := x509.MarshalPKCS8PrivateKey(key)
	return key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), err
}

// CertificatePEM encodes a certificate.
func CertificatePEM(der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
}

// Request returns a certificate request for the node's key, which it makes if there is none.
func Request(dir *datadir.Dir) ([]byte, error) {
	text, err := dir.Read(keyFile)
	if err != nil {
		return nil, err
	}
	key, damaged := keyutil.ParsePrivateKeyPEM(text)
	if damaged != nil {
		if key, text, err = NewKey(); err != nil {
			return nil, err
		}
		if err := dir.Write(keyFile, text); err != nil {
			return nil, err
		}
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}

// TrialRequest is Request, but that it does not store a key which it has had to make.
func TrialRequest(dir *datadir.Dir) ([]byte, error) {
	text, _ := dir.Read(keyFile) // then it has none
	key, err := keyutil.ParsePrivateKeyPEM(text)
	if err != nil {
		if key, _, err = NewKey(); err != nil {
			return nil, err
		}
	}
	return x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
}

// Save stores a certificate that the cloud has signed for the node's key.
func Save(dir *datadir.Dir, certificate []byte, ca *x509.Certificate) (*Node, error) {
	chain := append(CertificatePEM(certificate), CertificatePEM(ca.Raw)...)
	node, err := parse(dir, chain)
	if err != nil {
		return nil, fmt.Errorf("the cloud's certificate for this node is not usable: %w", err)
	}
	return node, dir.Write(certFile, chain)
}
