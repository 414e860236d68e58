// Package serving keeps the metaserver's certificate: one from the cluster's
// signer, which pods trust, and until there is that, one of the node's own.
package serving

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/datadir"
	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	signedFile = "serving.pem"
	// Each try costs the link most of a kilobyte.
	firstRetry, longestRetry = 15 * time.Second, time.Hour
	// lookEvery bounds a wait for the time to renew, since the clock may be set meanwhile.
	lookEvery = time.Minute
	// signerBackdate is how far before its issue the cluster's signer starts a certificate.
	signerBackdate = 5 * time.Minute
)

// Certificates holds the current certificate.
type Certificates struct {
	dir       *datadir.Dir
	node      string
	addresses []net.IP

	own    *tls.Certificate
	signed atomic.Pointer[tls.Certificate]
}

// Load reads or makes the certificates for loopback and the given addresses.
func Load(dir *datadir.Dir, node string, addresses ...net.IP) (c *Certificates, err error) {
	c = &Certificates{dir: dir, node: node, addresses: []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}}
	for _, ip := range addresses {
		if !ip.IsUnspecified() && !slices.ContainsFunc(c.addresses, ip.Equal) {
			c.addresses = append(c.addresses, ip)
		}
	}
	if c.own, err = c.selfSigned(); err != nil {
		return nil, err
	}
	signed, err := c.load(signedFile)
	c.signed.Store(signed)
	return c, err
}

// Get is for tls.Config.GetCertificate.
func (c *Certificates) Get(*tls.ClientHelloInfo) (*tls.Certificate, error) {
	if signed := c.signed.Load(); signed != nil {
		return signed, nil
	}
	return c.own, nil
}

// Expires returns the zero time while the certificate is the node's own.
func (c *Certificates) Expires() time.Time {
	if signed := c.signed.Load(); signed != nil {
		return signed.Leaf.NotAfter
	}
	return time.Time{}
}

func (c *Certificates) untilRenewal() time.Duration {
	signed := c.signed.Load()
	if signed == nil {
		return 0
	}
	issued := signed.Leaf.NotBefore.Add(signerBackdate)
	return time.Until(issued.Add(signed.Leaf.NotAfter.Sub(issued) / 2))
}

// Run gets a signed certificate, and a new one at half its life, until ctx ends.
func (c *Certificates) Run(ctx context.Context, u *uplink.Uplink) error {
	if c.signed.Load() == nil {
		klog.InfoS("Serving HTTPS with a self-signed certificate until the cluster's signer answers; pods will not trust it", "certificate", c.dir.Path(selfSignedCertFile))
	}
	var request *pending
	for retry, pause := firstRetry, time.Duration(0); ; {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil
		}
		if pause = min(c.untilRenewal(), lookEvery); pause > 0 {
			continue
		}
		var err error
		if request == nil {
			request, err = c.newRequest()
		}
		if err == nil {
			err = c.obtain(ctx, u, request)
		}
		// A clock that is far ahead makes even a new certificate look old.
		if err == nil && c.untilRenewal() > 0 {
			retry = firstRetry
		} else {
			pause, retry = retry, min(2*retry, longestRetry)
		}
		if err == nil {
			request = nil
		} else if ctx.Err() == nil && !errors.Is(err, uplink.ErrOffline) {
			klog.ErrorS(err, "Cannot get a serving certificate from the cluster's signer", "nextTry", pause)
		}
	}
}

type pending struct{ csr, key []byte }

func (c *Certificates) newRequest() (*pending, error) {
	key, keyPEM, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{
		Subject:  pkix.Name{CommonName: "system:node:" + c.node, Organization: []string{"system:nodes"}},
		DNSNames: []string{"localhost"}, IPAddresses: c.addresses,
	}, key)
	return &pending{csr, keyPEM}, err
}

func (c *Certificates) obtain(ctx context.Context, u *uplink.Uplink, request *pending) error {
	if err := u.AwaitOnline(ctx); err != nil {
		return err
	}
	stream, err := u.Open(ctx, &protocol.Certify{CSR: request.csr})
	if err != nil {
		return err
	}
	defer stream.Close()
	answer, err := uplink.Expect[*protocol.Certificate](ctx, stream)
	if err != nil {
		return err
	}
	signed, err := c.save(signedFile, answer.PEM, request.key)
	if signed != nil {
		c.signed.Store(signed)
		klog.InfoS("Serving HTTPS with a certificate from the cluster's signer", "expires", signed.Leaf.NotAfter)
	}
	return err
}
