package authority

import (
	"context"
	"crypto/x509"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Credential is what a node shows in order to join.
type Credential interface {
	// Kind is for the log.
	Kind() string
	// LooksValid says, without a call to the apiserver, whether it is one that admits some node.
	LooksValid() bool
	mayClaim(context.Context, claim) error
}

// claim is a key's wish for a name.
type claim struct {
	name, pin string
	// known is the name's record, or nil.
	known *corev1.Secret
}

// holds says whether the key has the name already.
func (c claim) holds() bool {
	return c.known != nil && nodeOf(c.known) == Node{Name: c.name, pin: c.pin}
}

func (c claim) wasDisplaced() bool {
	return c.known != nil && !nodeOf(c.known).Revoked && slices.Contains(displacedIn(c.known), c.pin)
}

// Join checks a credential and returns the node's certificate.
func (a *Authority) Join(ctx context.Context, credential Credential, request protocol.JoinRequest) ([]byte, error) {
	csr, err := parseRequest(request)
	if err != nil {
		return nil, err
	}
	// Of two that claim a name at once, the second finds the first's Secret on its next try.
	err = retry.OnError(retry.DefaultRetry, func(err error) bool { return apierrors.IsAlreadyExists(err) || apierrors.IsConflict(err) }, func() error {
		switch c, err := a.judge(ctx, credential, request.Node, csr); {
		case err != nil || c.holds():
			return err
		case c.known == nil:
			return a.write(ctx, nil, nodeSecret(c.name, c.pin))
		default:
			return a.write(ctx, c.known, succeeding(c.known, c.name, c.pin))
		}
	})
	if err != nil {
		return nil, err
	}
	return a.issue(request.Node, csr.PublicKey)
}

// CheckJoin says whether Join would admit a request, and changes nothing.
func (a *Authority) CheckJoin(ctx context.Context, credential Credential, request protocol.JoinRequest) error {
	csr, err := parseRequest(request)
	if err == nil {
		_, err = a.judge(ctx, credential, request.Node, csr)
	}
	return err
}

func parseRequest(request protocol.JoinRequest) (*x509.CertificateRequest, error) {
	if err := protocol.CheckNodeName(request.Node); err != nil {
		return nil, Denial(err.Error())
	}
	csr, err := x509.ParseCertificateRequest(request.CSR)
	if err != nil || csr.CheckSignature() != nil {
		return nil, Denial("the certificate request is not valid")
	}
	return csr, nil
}

// judge reads the node's Secret before the credential, so that a revocation, which deletes tokens first, cannot slip between.
func (a *Authority) judge(ctx context.Context, credential Credential, name string, csr *x509.CertificateRequest) (claim, error) {
	ctx = cluster.Quiet(ctx)
	known, lost, err := a.latest(ctx, name)
	if err != nil {
		return claim{}, err
	}
	if lost {
		return claim{}, errRecordLost
	}
	c := claim{name: name, pin: protocol.Pin(&x509.Certificate{RawSubjectPublicKeyInfo: csr.RawSubjectPublicKeyInfo}), known: known}
	return c, credential.mayClaim(ctx, c)
}

// ByToken returns the credential of a node that shows a join token.
func (a *Authority) ByToken(text string) Credential { return shownToken{a, text} }

type shownToken struct {
	authority *Authority
	text      string
}

func (shownToken) Kind() string { return "token" }

func (s shownToken) LooksValid() bool {
	token, err := protocol.ParseJoinToken(s.text)
	if err == nil {
		_, err = judgeToken(token, s.authority.cache.Get(tokenPrefix+token.ID))
	}
	return err == nil
}

// mayClaim lets a token without a name have only a name that is nobody's, or this key's already.
func (s shownToken) mayClaim(ctx context.Context, c claim) error {
	const advice = ": use a token made with --node"
	switch token, err := s.authority.checkToken(ctx, s.text); {
	case err != nil:
		return err
	case c.wasDisplaced() && token.version < versionOf(c.known):
		// Two machines that have one token would take turns.
		return ErrDisplaced
	case token.Node == c.name:
		return nil
	case token.Node != "":
		return Denial(fmt.Sprintf("the join token is for node %q, not %q", token.Node, c.name))
	case c.known != nil && nodeOf(c.known).Revoked:
		return errRevoked
	case c.holds():
		return nil
	case c.known != nil:
		return Denial(fmt.Sprintf("another node has already joined as %q", c.name) + advice)
	}
	_, err := s.authority.client.CoreV1().Nodes().Get(ctx, c.name, metav1.GetOptions{})
	switch {
	case err == nil:
		return Denial(fmt.Sprintf("the cluster already has a Node named %q", c.name) + advice)
	case apierrors.IsForbidden(err):
		return Denial("the cloud may not get Nodes, so it cannot tell that the name is free" + advice)
	case apierrors.IsNotFound(err):
		return nil
	}
	return err
}
