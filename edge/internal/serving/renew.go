package serving

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"os"
	"slices"
	"time"

	"k8s.io/client-go/util/keyutil"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/identity"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// Each try costs the link most of a kilobyte.
	firstRetry, longestRetry = 15 * time.Second, time.Hour
	// lookEvery bounds a wait for the time to renew, since the clock may be set meanwhile.
	lookEvery    = time.Minute
	greetingWait = 2 * time.Second
	// signerBackdate is how far before its issue the cluster's signer starts a certificate.
	signerBackdate = 5 * time.Minute
)

// Run gets a signed certificate until ctx ends: at first, at half its life, and when the signer changes.
func (s *Signed) Run(ctx context.Context) error {
	if s.issued.Load() == nil {
		klog.InfoS("Serving HTTPS with a self-signed certificate until the cluster's signer answers; pods will not trust it", "certificate", s.dir.Path(selfSignedCertFile))
	}
	s.awaitGreeting(ctx)
	for ctx.Err() == nil {
		signer, _ := s.signer()
		term, end := context.WithCancel(ctx)
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			s.keep(term, signer)
		}()
		s.awaitOtherSigner(ctx, signer)
		end()
		<-ended
	}
	return nil
}

// awaitGreeting saves a request that the cloud's first notice would cancel. An older cloud sends none.
func (s *Signed) awaitGreeting(ctx context.Context) {
	if s.uplink.AwaitOnline(ctx) != nil {
		return
	}
	limited, cancel := context.WithTimeout(ctx, greetingWait)
	defer cancel()
	s.awaitOtherSigner(limited, protocol.Signer{})
}

// signer is the zero value until a cloud has told of one.
func (s *Signed) signer() (protocol.Signer, <-chan struct{}) {
	notice, replaced := s.uplink.Signer.Latest()
	return *cmp.Or(notice, &protocol.Signer{}), replaced
}

func (s *Signed) awaitOtherSigner(ctx context.Context, known protocol.Signer) {
	for signer, replaced := s.signer(); signer == known && ctx.Err() == nil; signer, replaced = s.signer() {
		select {
		case <-replaced:
		case <-ctx.Done():
		}
	}
}

// keep has a certificate from one signer until ctx ends.
func (s *Signed) keep(ctx context.Context, signer protocol.Signer) {
	if signer.OmitLoopback && len(s.beyondLoopback()) == 0 {
		s.discard()
		return
	}
	var request *pending
	for retry, pause := firstRetry, time.Duration(0); ; {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return
		}
		if pause = min(s.untilRenewal(signer), lookEvery); pause > 0 {
			continue
		}
		var err error
		if request == nil {
			request, err = s.newRequest(signer)
		}
		if err == nil {
			err = s.obtain(ctx, request)
		}
		// Even a new certificate is due if pods would not trust it, or if a clock is far ahead.
		if err == nil && s.untilRenewal(signer) > 0 {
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

// discard drops a certificate for loopback, which is all that the node serves on.
func (s *Signed) discard() {
	klog.InfoS("Serving HTTPS with a self-signed certificate, as the cloud has --serving-omit-loopback", "certificate", s.dir.Path(selfSignedCertFile))
	if s.issued.Swap(nil) == nil {
		return
	}
	if err := os.Remove(s.dir.Path(signedFile)); err != nil {
		klog.ErrorS(err, "Cannot delete the signed serving certificate")
	}
}

func (s *Signed) untilRenewal(signer protocol.Signer) time.Duration {
	current := s.issued.Load()
	if current == nil || signer.Sum != 0 && signer.Sum != current.signer {
		return 0
	}
	leaf := current.pair.Leaf
	// The node may have begun to listen on another loopback address.
	if !signer.OmitLoopback && slices.ContainsFunc(leaf.IPAddresses, net.IP.IsLoopback) && !covers(leaf, s.addresses) {
		return 0
	}
	now, known := s.uplink.CloudTime()
	if !known {
		now = time.Now()
	}
	began := leaf.NotBefore.Add(signerBackdate)
	return began.Add(leaf.NotAfter.Sub(began) / 2).Sub(now)
}

// unstamped returns, as PEM, a certificate that is due only because its signer is not known.
func (s *Signed) unstamped() (chain, key []byte) {
	current := s.issued.Load()
	if current == nil || current.signer != 0 || s.untilRenewal(protocol.Signer{}) <= 0 {
		return nil, nil
	}
	key, err := keyutil.MarshalPrivateKeyToPEM(current.pair.PrivateKey)
	if err != nil {
		return nil, nil
	}
	for _, der := range current.pair.Certificate {
		chain = append(chain, identity.CertificatePEM(der)...)
	}
	return chain, key
}

type pending struct{ csr, key []byte }

func (s *Signed) newRequest(signer protocol.Signer) (*pending, error) {
	key, keyPEM, err := identity.NewKey()
	if err != nil {
		return nil, err
	}
	request := &x509.CertificateRequest{
		Subject:  pkix.Name{CommonName: "system:node:" + s.node, Organization: []string{"system:nodes"}},
		DNSNames: []string{"localhost"}, IPAddresses: s.addresses,
	}
	if signer.OmitLoopback {
		request.DNSNames, request.IPAddresses = nil, s.beyondLoopback()
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, request, key)
	return &pending{csr, keyPEM}, err
}

func (s *Signed) obtain(ctx context.Context, request *pending) error {
	if err := s.uplink.AwaitOnline(ctx); err != nil {
		return err
	}
	current, currentKey := s.unstamped()
	stream, err := s.uplink.Open(ctx, &protocol.Certify{CSR: request.csr, Current: current})
	if err != nil {
		return err
	}
	defer stream.Close()
	answer, err := uplink.Expect[*protocol.Certificate](ctx, stream)
	if err != nil {
		return err
	}
	if current != nil && bytes.Equal(answer.PEM, current) {
		return s.store(current, currentKey, answer.Signer)
	}
	if err := s.store(answer.PEM, request.key, answer.Signer); err != nil {
		return err
	}
	klog.InfoS("Serving HTTPS with a certificate from the cluster's signer", "expires", s.Expires())
	return nil
}
