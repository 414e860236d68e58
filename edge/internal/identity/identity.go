// Package identity owns the node's keys and certificates, and what it takes for
// the cloud. They are files beside the database, so they survive its loss.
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
	"time"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// nodeFile holds the node's certificate, the cloud's CA and the node's key, as PEM.
const nodeFile = "node.pem"

// ErrOtherCloud means that the server's certificate is not from the expected CA.
var ErrOtherCloud = errors.New("the server is not the cloud that this node trusts")

// Node is the identity of a node that has joined.
type Node struct {
	Certificate tls.Certificate
	ca          *x509.Certificate
}

// Load returns nil if the node has not joined.
func Load(dir *datadir.Dir, name string) (*Node, error) {
	text, err := dir.Read(nodeFile)
	if err != nil || text == nil {
		return nil, err
	}
	node, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (%w): remove it and join again with a token", dir.Path(nodeFile), err)
	}
	if joined := node.Certificate.Leaf.Subject.CommonName; joined != name {
		return nil, fmt.Errorf("the data directory belongs to node %q, not %q: correct --node-name or use another --data-dir", joined, name)
	}
	return node, nil
}

func parse(text []byte) (*Node, error) {
	pair, err := tls.X509KeyPair(text, text)
	if err != nil {
		return nil, err
	}
	if len(pair.Certificate) != 2 {
		return nil, errors.New("it lacks the CA")
	}
	ca, err := x509.ParseCertificate(pair.Certificate[1])
	pair.Certificate = pair.Certificate[:1]
	return &Node{Certificate: pair, ca: ca}, err
}

// Pin identifies the cloud that the node has joined.
func (n *Node) Pin() string { return protocol.Pin(n.ca) }

// Request is a new key that waits for its certificate.
type Request struct {
	key *ecdsa.PrivateKey
	// CSR is DER.
	CSR []byte
}

// NewRequest makes a key, and a request for a certificate with these names.
func NewRequest(names *x509.CertificateRequest) (*Request, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, names, key)
	return &Request{key: key, CSR: csr}, err
}

// encode returns the certificates and the key as one PEM text.
func (r *Request) encode(chain ...[]byte) ([]byte, error) {
	var text []byte
	for _, der := range chain {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	key, err := x509.MarshalPKCS8PrivateKey(r.key)
	return append(text, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...), err
}

// Complete stores the identity that the cloud has signed.
func (r *Request) Complete(dir *datadir.Dir, certificate []byte, ca *x509.Certificate) (*Node, error) {
	text, err := r.encode(certificate, ca.Raw)
	if err != nil {
		return nil, err
	}
	node, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("the cloud's answer is not usable: %w", err)
	}
	return node, dir.Write(nodeFile, text)
}

// VerifyCloud checks a server's chain against a pin, and returns the CA.
func VerifyCloud(chain []*x509.Certificate, pin string) (*x509.Certificate, error) {
	if len(chain) != 2 || protocol.Pin(chain[1]) != pin {
		return nil, ErrOtherCloud
	}
	roots := x509.NewCertPool()
	roots.AddCert(chain[1])
	// A node may boot with any time on its clock, and the pin says more than dates could.
	_, err := chain[0].Verify(x509.VerifyOptions{Roots: roots, DNSName: protocol.ServerName, CurrentTime: chain[0].NotBefore.Add(time.Second)})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOtherCloud, err)
	}
	return chain[1], nil
}
