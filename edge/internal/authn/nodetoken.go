package authn

import (
	"context"
	"math"

	"github.com/metarelay/metarelay/internal/satoken"
)

// NodeTokens are those that the node has signed for its pods in an outage. The apiserver knows none of them.
type NodeTokens interface {
	// Signed says whether a token is one.
	Signed(token string) bool
	// Claims returns what it says, or nil if its pod has gone. Without audiences, it is for the apiserver.
	Claims(token string) *satoken.Claims
	// Exchange returns the apiserver's token for the same pod and audiences, or "" if that gives none.
	Exchange(ctx context.Context, token string) (string, error)
}

func (a *Authenticator) signedByNode(token string) bool {
	return a.options.NodeTokens != nil && a.options.NodeTokens.Signed(token)
}

// Exchange returns the credential that the apiserver is to be shown. It is the zero value if there is none for a node's token.
func (a *Authenticator) Exchange(ctx context.Context, credential Credential) (Credential, error) {
	if !a.signedByNode(credential.Token) {
		return credential, nil
	}
	token, err := a.options.NodeTokens.Exchange(ctx, credential.Token)
	return Credential{Token: token}, err
}

// holderOf gives a node's token the rights that the pod's own would have by the offline rules.
func (a *Authenticator) holderOf(token string) *Principal {
	claims := a.options.NodeTokens.Claims(token)
	if claims == nil || len(claims.Audiences) > 0 && !a.callers.answersTo(claims.Audiences) {
		return nil
	}
	holder := &account{UID: a.callers.accountUID(claims.User()), Binding: claims.Pod().UID}
	if a.callers.refused(holder, math.MaxInt64) {
		return nil
	}
	return &Principal{User: claims.User(), ServiceAccount: true, Identities: a.callers.lendersTo(holder)}
}
