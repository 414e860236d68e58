package asnode

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"strings"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcertificates "k8s.io/client-go/kubernetes/typed/certificates/v1"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/access"
	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/certify"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// lifetime is what is asked of the signer, which may give less.
	lifetime = 30 * 24 * time.Hour
	// signerBackdate is how far before its issue the signer starts a certificate.
	signerBackdate = 5 * time.Minute
)

// issuer gets the nodes' client certificates.
type issuer struct {
	secrets  typedcore.SecretInterface
	requests typedcertificates.CertificateSigningRequestInterface
}

func newIssuer(c *cluster.Cluster, namespace string) *issuer {
	return &issuer{secrets: c.Typed.CoreV1().Secrets(namespace), requests: c.Typed.CertificatesV1().CertificateSigningRequests()}
}

func objectName(node string) string {
	return strings.Replace(authority.ObjectName(node), "-node-", "-kubelet-", 1)
}

func serialOf(pair *tls.Certificate) string { return pair.Leaf.SerialNumber.String() }

func halfLife(leaf *x509.Certificate) time.Time {
	issued := leaf.NotBefore.Add(signerBackdate)
	return issued.Add(leaf.NotAfter.Sub(issued) / 2)
}

// certificate returns the stored one, unless that is past half its life or has the refused serial.
func (i *issuer) certificate(ctx context.Context, node, refused string) (*tls.Certificate, error) {
	secret, err := i.secrets.Get(ctx, objectName(node), metav1.GetOptions{})
	missing := apierrors.IsNotFound(err)
	if missing {
		secret = &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: objectName(node)}, Type: corev1.SecretTypeTLS}
	} else if err != nil {
		return nil, fmt.Errorf("cannot read the node's client certificate: %w", err)
	}
	if pair, err := pairIn(secret, node); err == nil && serialOf(pair) != refused && time.Now().Before(halfLife(pair.Leaf)) {
		return pair, nil
	}
	secret.Data, err = i.issue(ctx, node)
	if apierrors.IsForbidden(err) {
		return nil, protocol.CloudForbidden.Because("metarelay-cloud cannot act as this node for its kubelet. It needs permission to create and approve " +
			"requests to the signer " + certificatesv1.KubeAPIServerClientKubeletSignerName + ", which the chart's relay.kubelets gives")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot get a client certificate for the node: %w", err)
	}
	i.store(ctx, secret, missing)
	return pairIn(secret, node)
}

func pairIn(secret *corev1.Secret, node string) (*tls.Certificate, error) {
	pair, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	if err != nil {
		return nil, err
	}
	if name := pair.Leaf.Subject.CommonName; name != access.NodeUser(node).Username {
		return nil, fmt.Errorf("the node's client certificate is for %q", name)
	}
	return &pair, nil
}

// store may fail, as when another replica was first. That costs the next replica a certificate at most.
func (i *issuer) store(ctx context.Context, secret *corev1.Secret, missing bool) {
	var err error
	if missing {
		_, err = i.secrets.Create(ctx, secret, metav1.CreateOptions{})
	} else {
		_, err = i.secrets.Update(ctx, secret, metav1.UpdateOptions{})
	}
	if err != nil {
		klog.V(1).InfoS("Cannot store a node's client certificate", "secret", secret.Name, "cause", err.Error())
	}
}

// issue returns a new certificate and its key, as a Secret has them.
func (i *issuer) issue(ctx context.Context, node string) (map[string][]byte, error) {
	keyPEM, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return nil, err
	}
	key, err := keyutil.ParsePrivateKeyPEM(keyPEM)
	if err != nil {
		return nil, err
	}
	request, err := certutil.MakeCSR(key, &pkix.Name{CommonName: access.NodeUser(node).Username, Organization: []string{"system:nodes"}}, nil, nil)
	if err != nil {
		return nil, err
	}
	csr, err := i.requests.Create(ctx, &certificatesv1.CertificateSigningRequest{
		ObjectMeta: metav1.ObjectMeta{GenerateName: objectName(node) + "-"},
		Spec: certificatesv1.CertificateSigningRequestSpec{
			Request: request, SignerName: certificatesv1.KubeAPIServerClientKubeletSignerName, ExpirationSeconds: new(int32(lifetime.Seconds())),
			Usages: []certificatesv1.KeyUsage{certificatesv1.UsageDigitalSignature, certificatesv1.UsageClientAuth},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	// The cluster removes a request that is left behind.
	defer func() { _ = certify.Remove(ctx, i.requests, csr) }()
	if err := certify.Approve(ctx, i.requests, csr, "The node has joined, and its kubelet is behind its edge."); err != nil {
		return nil, err
	}
	signed, err := certify.AwaitSigned(ctx, i.requests, csr.Name, request)
	if err != nil {
		return nil, err
	}
	return map[string][]byte{corev1.TLSCertKey: signed.Status.Certificate, corev1.TLSPrivateKeyKey: keyPEM}, nil
}
