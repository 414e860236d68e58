// Package certify gets nodes their serving certificates from the cluster's own
// signer, so that the CA which pods have mounted trusts the metaserver.
package certify

import (
	"bytes"
	"context"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/time/rate"
	certificatesv1 "k8s.io/api/certificates/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typed "k8s.io/client-go/kubernetes/typed/certificates/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/authority"
	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A whole fleet asks when the CA changes. Each certificate takes about six calls, so this is a quarter of --kube-api-qps.
const rateShare, burst = 0.04, 20

// Certifier makes and approves CertificateSigningRequests.
type Certifier struct {
	signer   *Signer
	requests typed.CertificateSigningRequestInterface
	allowed  []netip.Prefix
	pace     *rate.Limiter
}

// New returns a certifier. Nodes may have certificates for the allowed addresses, besides loopback and link-local ones.
func New(signer *Signer, allowed []netip.Prefix) *Certifier {
	return &Certifier{
		signer: signer, requests: signer.Cluster.Typed.CertificatesV1().CertificateSigningRequests(), allowed: allowed,
		pace: rate.NewLimiter(rate.Limit(signer.Cluster.Config.RateLimiter.QPS()*rateShare), burst),
	}
}

// Certify answers when the signer has, however long that takes.
func (c *Certifier) Certify(s *exchange.Stream, request *protocol.Certify) error {
	if err := c.vet(s.Node, request.CSR); err != nil {
		klog.InfoS("Refused a serving certificate", "node", s.Node, "reason", err.Error())
		return protocol.Unsupported.Because(err.Error())
	}
	if sum := c.signer.keeps(request.Current); sum != 0 {
		s.Send(&protocol.Certificate{PEM: request.Current, Signer: sum})
		return nil
	}
	ctx, name := cluster.Quiet(s.Context()), authority.ObjectName(s.Node)
	if err := c.pace.Wait(ctx); err != nil {
		return err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: request.CSR})
	if err := c.submit(ctx, name, text); err != nil {
		return fmt.Errorf("the cloud cannot request the certificate: %w", err)
	}
	csr, err := AwaitSigned(ctx, c.requests, name, text)
	if err != nil {
		return err
	}
	s.Send(&protocol.Certificate{PEM: csr.Status.Certificate, Signer: c.signer.sumOf(csr.Status.Certificate)})
	return Remove(ctx, c.requests, csr)
}

// vet matters: whoever has a certificate from this signer for the apiserver's name can pass for the apiserver.
func (c *Certifier) vet(node string, der []byte) error {
	csr, err := x509.ParseCertificateRequest(der)
	if err != nil || csr.CheckSignature() != nil {
		return errors.New("the certificate request is not valid")
	}
	// Names holds every attribute, so a second common name cannot hide behind the first.
	if want := (pkix.Name{CommonName: "system:node:" + node, Organization: []string{"system:nodes"}}); csr.Subject.String() != want.String() || len(csr.Subject.Names) != 2 {
		return fmt.Errorf("the subject must be %s", want)
	}
	if len(csr.URIs)+len(csr.EmailAddresses) > 0 || slices.ContainsFunc(csr.DNSNames, func(name string) bool { return name != "localhost" }) {
		return errors.New("the only name that a node may have a certificate for is localhost")
	}
	if c.signer.OmitLoopback && (len(csr.DNSNames) > 0 || slices.ContainsFunc(csr.IPAddresses, net.IP.IsLoopback)) {
		return errors.New("the cloud has --serving-omit-loopback, and the node asks for loopback: upgrade the node")
	}
	for _, ip := range csr.IPAddresses {
		address, _ := netip.AddrFromSlice(ip)
		address = address.Unmap()
		if !address.IsLoopback() && !address.IsLinkLocalUnicast() && !slices.ContainsFunc(c.allowed, func(p netip.Prefix) bool { return p.Contains(address) }) {
			return fmt.Errorf("%s is not loopback, link-local or in the cloud's --serving-addresses", address)
		}
	}
	return nil
}

// submit leaves one approved request for the node, which has exactly the text that was vetted.
func (c *Certifier) submit(ctx context.Context, name string, text []byte) error {
	want := c.signer.specOf(text)
	csr, err := c.requests.Get(ctx, name, metav1.GetOptions{})
	stale := err == nil && (!bytes.Equal(csr.Spec.Request, text) || csr.Spec.SignerName != want.SignerName || !slices.Equal(csr.Spec.Usages, want.Usages))
	if stale {
		err = Remove(ctx, c.requests, csr)
	}
	if stale && err == nil || apierrors.IsNotFound(err) {
		csr, err = c.requests.Create(ctx, &certificatesv1.CertificateSigningRequest{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: want}, metav1.CreateOptions{})
	}
	if err != nil || len(csr.Status.Conditions) > 0 {
		return err
	}
	return Approve(ctx, c.requests, csr, "The node has joined, and may have these addresses.")
}
