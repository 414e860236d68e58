// Package authority owns who may join: the relay's CA, the join tokens and the
// nodes' certificates. All of its state is in Secrets of the relay's namespace.
package authority

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net/url"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	caSecret   = "metarelay-ca"
	caLifetime = 30 * 365 * 24 * time.Hour
	// backdate allows for clocks that disagree.
	backdate = time.Hour
)

// Options are an authority's settings.
type Options struct {
	Namespace string
	// Existing makes Open fail where it would make a CA.
	Existing bool
	// NodeLifetime is that of a node's certificate, and NodeGrace how long after that it can still be renewed.
	NodeLifetime, NodeGrace time.Duration
	// JoinCAFile, if set, has the CAs whose node certificates serve in place of a join token.
	JoinCAFile string
}

// Authority admits nodes.
type Authority struct {
	options Options
	client  kubernetes.Interface
	secrets typedcorev1.SecretInterface
	// cache has the namespace's Secrets while Run runs.
	cache    *cluster.Cache[*corev1.Secret]
	lost     lostRecords
	admitted admittedNodes
	ca       atomic.Pointer[ca]
	onJoin   atomic.Pointer[func()]
}

// ca is the CA, with what is made from it.
type ca struct {
	cert     *x509.Certificate
	key      crypto.Signer
	serving  *tls.Certificate
	grantKey []byte
}

// Open loads the CA, and makes it and the namespace if they are missing. Of
// several processes that do so at once, all end up with the same CA.
func Open(ctx context.Context, c *cluster.Cluster, options Options) (*Authority, error) {
	a := &Authority{options: options, client: c.Typed, secrets: c.Typed.CoreV1().Secrets(options.Namespace)}
	secret, err := a.readCA(ctx)
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	if apierrors.IsNotFound(err) && options.Existing {
		return nil, fmt.Errorf("no metarelay-cloud has run in the namespace %q: check --system-namespace and --kubeconfig", options.Namespace)
	}
	if apierrors.IsNotFound(err) {
		if secret, err = a.create(ctx); apierrors.IsAlreadyExists(err) {
			secret, err = a.secrets.Get(ctx, caSecret, metav1.GetOptions{})
		}
	}
	if refusal, refused := errors.AsType[*cluster.AccountError](err); refused {
		return nil, refusal
	}
	if _, unreachable := errors.AsType[*url.Error](err); unreachable {
		return nil, fmt.Errorf("cannot reach the cluster at %s: %w", c.Config.Host, errors.Unwrap(err))
	}
	if err != nil {
		return nil, fmt.Errorf("cannot load the CA from --system-namespace %s of the cluster at %s: %w", options.Namespace, c.Config.Host, err)
	}
	a.cache = cluster.NewCache[*corev1.Secret](a.secrets, "")
	a.lost.byName = map[string]lostRecord{}
	return a, a.adopt(secret)
}

// readCA waits as often and as long as the apiserver asks it to.
func (a *Authority) readCA(ctx context.Context) (*corev1.Secret, error) {
	var throttle cluster.Throttle
	for {
		secret, call := &corev1.Secret{}, a.client.CoreV1().RESTClient().Get().Namespace(a.options.Namespace).Resource("secrets").Name(caSecret)
		limited, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
		err := throttle.Do(limited, call, secret)
		cancel()
		wait, _ := throttle.Left()
		if wait == 0 {
			return secret, err
		}
		klog.InfoS("The apiserver asks for a wait before the CA is read", "wait", wait.Round(time.Second))
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return nil, err
		}
	}
}

func (a *Authority) adopt(secret *corev1.Secret) error {
	pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	if err == nil && !pair.Leaf.IsCA {
		err = errors.New("its certificate may not sign others")
	}
	if err != nil {
		return fmt.Errorf("the Secret %s/%s holds no usable CA: %w", a.options.Namespace, caSecret, err)
	}
	next := &ca{cert: pair.Leaf}
	next.key, _ = pair.PrivateKey.(crypto.Signer) // every key that tls parses is one
	der, err := x509.MarshalPKCS8PrivateKey(next.key)
	if err != nil {
		return err
	}
	if next.grantKey, err = hkdf.Key(sha256.New, der, nil, "grants", sha256.Size); err != nil {
		return err
	}
	if next.serving, err = next.newServingCertificate(); err == nil {
		a.ca.Store(next)
	}
	return err
}

func (a *Authority) create(ctx context.Context) (*corev1.Secret, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: caSecret},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(caLifetime),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	keyPEM, err := keyutil.MarshalPrivateKeyToPEM(key)
	if err != nil {
		return nil, err
	}
	secret := &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: caSecret},
		Type:       corev1.SecretTypeTLS,
		Data: map[string][]byte{
			corev1.TLSCertKey:       pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
			corev1.TLSPrivateKeyKey: keyPEM,
		},
	}
	// The namespace comes second, so that a cloud whose namespace exists needs no right to make one.
	created, err := a.secrets.Create(ctx, secret, metav1.CreateOptions{})
	if !apierrors.IsNotFound(err) {
		return created, err
	}
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: a.options.Namespace}}
	if _, err := a.client.CoreV1().Namespaces().Create(ctx, namespace, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, err
	}
	return a.secrets.Create(ctx, secret, metav1.CreateOptions{})
}

// Expires returns when the CA's certificate does.
func (a *Authority) Expires() time.Time { return a.ca.Load().cert.NotAfter }

// Pin identifies the CA.
func (a *Authority) Pin() string { return protocol.Pin(a.ca.Load().cert) }

// GrantKey returns the key that signs grants, the same on every replica.
func (a *Authority) GrantKey() []byte { return a.ca.Load().grantKey }

// ServingCertificate returns this process's certificate, whose key is never stored.
func (a *Authority) ServingCertificate(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	return a.ca.Load().serving, nil
}

// newServingCertificate makes the CA part of the chain, since a joining node knows only its pin.
func (c *ca) newServingCertificate() (*tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: protocol.ServerName}, DNSNames: []string{protocol.ServerName},
		NotBefore: c.cert.NotBefore, NotAfter: c.cert.NotAfter,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}, c.cert, key.Public(), c.key)
	return &tls.Certificate{Certificate: [][]byte{der, c.cert.Raw}, PrivateKey: key}, err
}
