package authority

import (
	"cmp"
	"context"
	"crypto"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// The Secret of a node that has joined. It says which key has the name.
const (
	nodePrefix = "metarelay-node-"
	nodeType   = corev1.SecretType("metarelay.io/node")
	keyPin     = "key"
	keyRevoked = "revoked"
	// keyDisplaced has the pins of the last keys that had the name before, one a line.
	keyDisplaced = "displaced"
	maxDisplaced = 8
	// keyLifted is the time of the last revocation that a join has lifted.
	keyLifted = "lifted"
)

const errRevoked = Denial("this node was revoked: only a new token made with --node lets it in again")

// ErrDisplaced is for a key whose name another key has taken.
const ErrDisplaced = Denial("another key has joined under this node's name since: another machine uses it")

// Node is what is stored about a node.
type Node struct {
	Name    string
	Revoked bool
	pin     string
}

func nodeOf(secret *corev1.Secret) Node {
	return Node{string(secret.Data[keyNode]), len(secret.Data[keyRevoked]) > 0, string(secret.Data[keyPin])}
}

// ObjectName is the name of an object about a node. A node's name may be too long to be part of one.
func ObjectName(node string) string {
	sum := sha256.Sum256([]byte(node))
	return nodePrefix + hex.EncodeToString(sum[:16])
}

func nodeSecret(name, pin string) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: ObjectName(name)}, Type: nodeType, Data: map[string][]byte{keyNode: []byte(name), keyPin: []byte(pin)}}
}

func displacedIn(record *corev1.Secret) []string {
	return strings.Fields(string(record.Data[keyDisplaced]))
}

// succeeding returns the record of a key that takes a name over.
func succeeding(known *corev1.Secret, name, pin string) *corev1.Secret {
	displaced := append([]string{nodeOf(known).pin}, displacedIn(known)...)
	displaced = slices.DeleteFunc(displaced, func(other string) bool { return other == pin })
	record := nodeSecret(name, pin)
	record.Data[keyDisplaced] = []byte(strings.Join(displaced[:min(len(displaced), maxDisplaced)], "\n"))
	if lifted := cmp.Or(string(known.Data[keyRevoked]), string(known.Data[keyLifted])); lifted != "" {
		record.Data[keyLifted] = []byte(lifted)
	}
	return record
}

// Nodes lists the nodes that have joined.
func (a *Authority) Nodes(ctx context.Context) ([]Node, error) {
	secrets, err := a.list(ctx, nodeType)
	nodes := make([]Node, len(secrets))
	for i := range secrets {
		nodes[i] = nodeOf(secrets[i])
	}
	slices.SortFunc(nodes, func(a, b Node) int { return strings.Compare(a.Name, b.Name) })
	return nodes, err
}

// issue signs a certificate that is good for a TLS client and nothing else.
func (a *Authority) issue(name string, key crypto.PublicKey) ([]byte, error) {
	ca := a.ca.Load()
	return x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(a.options.NodeLifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, ca.cert, key, ca.key)
}

// RenewAt is when half of a node's certificate's life is over.
func RenewAt(cert *x509.Certificate) time.Time {
	issued := cert.NotBefore.Add(backdate)
	return issued.Add(max(cert.NotAfter.Sub(issued)/2, time.Second))
}

// Renew returns the successor of an admitted node's certificate.
func (a *Authority) Renew(ctx context.Context, cert *x509.Certificate) (*x509.Certificate, error) {
	if err := a.Admit(ctx, cert); err != nil {
		return nil, err
	}
	der, err := a.issue(cert.Subject.CommonName, cert.PublicKey)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// Admit says whether the holder of a certificate is the node that it names.
func (a *Authority) Admit(ctx context.Context, cert *x509.Certificate) error {
	roots := x509.NewCertPool()
	roots.AddCert(a.ca.Load().cert)
	if _, err := cert.Verify(x509.VerifyOptions{
		Roots: roots, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}, CurrentTime: cert.NotBefore.Add(backdate),
	}); err != nil || cert.IsCA {
		return Denial("the node's certificate is not from this cloud's CA")
	}
	if time.Since(cert.NotAfter) > a.options.NodeGrace {
		return Denial(fmt.Sprintf("the node's certificate expired at %s, more than %s ago", cert.NotAfter.Format(time.RFC3339), a.options.NodeGrace))
	}
	// A fleet that finds a replica just started must not be looked up node by node.
	if !a.cache.AwaitFirstList(ctx) {
		return cmp.Or(a.Synced(), ctx.Err())
	}
	want := Node{Name: cert.Subject.CommonName, pin: protocol.Pin(cert)}
	a.admitted.add(want.Name)
	if known := a.cache.Get(ObjectName(want.Name)); known != nil && nodeOf(known) == want && a.lost.get(known.Name) == nil && !a.cache.Broken() {
		return nil
	}
	known, _, err := a.latest(ctx, want.Name)
	switch {
	case err != nil:
		return err
	case known == nil: // the cluster was restored to before the join
		return a.write(ctx, nil, nodeSecret(want.Name, want.pin))
	case nodeOf(known).Revoked:
		return errRevoked
	case nodeOf(known) != want:
		return ErrDisplaced
	}
	return nil
}

// ErrNotJoined is Revoke's for a name that no node has joined under.
var ErrNotJoined = errors.New("no node has joined")

// Bar gives a name that no node has joined under the record of a revoked one.
func (a *Authority) Bar(ctx context.Context, name string) error {
	if err := protocol.CheckNodeName(name); err != nil {
		return err
	}
	record := nodeSecret(name, "")
	record.Data[keyRevoked] = now()
	if err := a.write(ctx, nil, record); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

func now() []byte { return []byte(time.Now().UTC().Format(time.RFC3339Nano)) }

// Revoke shuts a node out, and deletes the tokens made for it, which it may still have.
func (a *Authority) Revoke(ctx context.Context, name string) error {
	ctx = cluster.Quiet(ctx)
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		known, err := a.current(ctx, ObjectName(name))
		if err != nil {
			return err
		}
		if known == nil {
			return fmt.Errorf("%w as %q", ErrNotJoined, name)
		}
		tokensLeft := a.DeleteTokens(ctx, func(t Token) bool { return t.Node == name })
		known.Data[keyRevoked] = now()
		if _, err := a.secrets.Update(ctx, known, metav1.UpdateOptions{}); err != nil || tokensLeft == nil {
			return err
		}
		return fmt.Errorf("node %q is revoked, but a join token that was made for it may still let it back in: %w", name, tokensLeft)
	})
}
