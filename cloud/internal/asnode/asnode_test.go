package asnode

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/bubble"
)

// signer is a cluster that signs each request for an hour, at once, unless it is down.
type signer struct {
	*cluster.Cluster
	t                  *testing.T
	down, impersonates atomic.Bool
	requests           atomic.Int64
}

func withSigner(t *testing.T, test func(*testing.T, *signer)) {
	bubble.Test(t, func(t *testing.T) {
		client := fake.NewSimpleClientset()
		s := &signer{Cluster: &cluster.Cluster{Typed: client, Config: &rest.Config{}}, t: t}
		client.PrependReactor("create", "selfsubjectaccessreviews", func(clienttesting.Action) (bool, runtime.Object, error) {
			return true, &authorizationv1.SelfSubjectAccessReview{Status: authorizationv1.SubjectAccessReviewStatus{Allowed: s.impersonates.Load()}}, nil
		})
		client.PrependReactor("create", "certificatesigningrequests", func(action clienttesting.Action) (bool, runtime.Object, error) {
			create, _ := action.(clienttesting.CreateAction)
			csr, _ := create.GetObject().(*certificatesv1.CertificateSigningRequest)
			return false, nil, s.sign(csr)
		})
		test(t, s)
	})
}

func (s *signer) sign(csr *certificatesv1.CertificateSigningRequest) error {
	csr.Name = fmt.Sprint(csr.GenerateName, s.requests.Add(1))
	block, _ := pem.Decode(csr.Spec.Request)
	request, err := x509.ParseCertificateRequest(block.Bytes)
	if err != nil || s.down.Load() {
		return err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	template := &x509.Certificate{Subject: request.Subject, NotBefore: time.Now().Add(-signerBackdate), NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, &x509.Certificate{}, request.PublicKey, key)
	csr.Status.Certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return err
}

func (s *signer) replica() *Nodes {
	n := New(s.Cluster, "system")
	s.t.Cleanup(func() { _ = n.Run(s.t.Context()) })
	return n
}

func (s *signer) expect(n *Nodes, works bool, requests int64) http.RoundTripper {
	s.t.Helper()
	transport, err := n.Transport(s.t.Context(), "shop")
	time.Sleep(time.Second)
	if (err == nil) != works || s.requests.Load() != requests {
		s.t.Fatalf("got %v after %d requests, want %d", err, s.requests.Load(), requests)
	}
	return transport
}

func TestCertificateIsSharedByReplicasAndRenewedWhileTheOldOneServes(t *testing.T) {
	withSigner(t, func(_ *testing.T, s *signer) {
		n := s.replica()
		s.expect(n, true, 1)
		s.expect(s.replica(), true, 1)
		time.Sleep(35 * time.Minute)
		s.down.Store(true)
		s.expect(n, true, 2)
		s.expect(n, true, 2)
		time.Sleep(35 * time.Minute)
		s.expect(n, false, 3)
		s.down.Store(false)
		time.Sleep(attemptTimeout + retryAfter)
		s.expect(n, true, 4)
	})
}

func TestRefusedCertificateIsReplacedButNotAgainAndAgain(t *testing.T) {
	withSigner(t, func(_ *testing.T, s *signer) {
		n := s.replica()
		first := s.expect(n, true, 1)
		n.Refused("shop", first)
		second := s.expect(n, true, 2)
		n.Refused("shop", first)
		s.expect(n, true, 2)
		n.Refused("shop", second)
		s.expect(n, false, 2)
		time.Sleep(replaceAfter)
		s.expect(n, true, 3)
	})
}

func TestCloudThatMayImpersonateNeedsNoSigner(t *testing.T) {
	withSigner(t, func(t *testing.T, s *signer) {
		s.impersonates.Store(true)
		if s.expect(s.replica(), true, 0) != nil {
			t.Error("it has a transport of its own")
		}
	})
}
