package authn

import (
	"context"
	"encoding/hex"
	"time"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// A token that is accepted longExpired after the expiry that it names is from an authenticator that does not read it.
const longExpired = 5 * time.Minute

// Review asks the cloud who a credential belongs to. The principal is nil for the apiserver's "no".
// A verb and a scope travel along, so that a new caller waits for the link once. The Verdict answers them.
func (a *Authenticator) Review(ctx context.Context, credential Credential, verb string, scope protocol.Scope) (*Principal, *protocol.Verdict, error) {
	asker := a.askerOf(credential)
	leave, err := a.lanes.enter(ctx, asker, len(credential.Token))
	if err != nil {
		return nil, nil, err
	}
	defer leave()
	review := &protocol.Review{Token: credential.Token, AsNode: credential.AsNode, Verb: verb, Scope: scope, Stranger: asker == ""}
	verdict, err := uplink.Call[*protocol.Verdict](ctx, a.options.Uplink, review)
	if err != nil {
		return nil, nil, err
	}
	principal := a.learn(credential, verdict)
	if principal != nil && !credential.AsNode {
		a.followers.follow(a.Key(credential), credential.Token)
	}
	return principal, verdict, nil
}

func (a *Authenticator) learn(credential Credential, verdict *protocol.Verdict) *Principal {
	if verdict.User == "" {
		a.refuse(credential.Token)
		return nil
	}
	a.options.Contact.Answered()
	c := a.describe(credential.Token, verdict)
	if c.expired(a.options.Contact.Now().Add(-longExpired)) {
		c.Expires, c.Tracked = 0, false
	}
	return a.callers.accept(a.Key(credential), c)
}

func (a *Authenticator) describe(token string, verdict *protocol.Verdict) *caller {
	c := &caller{User: verdict.User, Identity: hex.EncodeToString(verdict.Identity), Tracked: verdict.Tracked, Personal: verdict.Personal}
	claims := satoken.Read(token)
	if claims == nil {
		return c
	}
	c.Expires, c.Content = claims.Expires, a.hash(claims.Payload)
	if claims.User() != verdict.User {
		return c
	}
	c.Account, c.SignedBy = accountOf(claims, verdict.Audiences), a.verifier.keyOf(token)
	// An older cloud tracks these tokens without saying so.
	if _, greets := a.options.Uplink.CloudTime(); !greets {
		c.Tracked = c.Expires != 0
	}
	return c
}

// refuse believes what a token says of itself only if the apiserver has accepted it before, or the cluster has signed it.
func (a *Authenticator) refuse(token string) {
	key, claims := a.hash(token), satoken.Read(token)
	c, known := a.callers.get(key)
	signed := claims != nil && claims.User() != "" && a.verifier.keyOf(token) != ""
	if !known && !signed {
		return
	}
	if !known {
		c = caller{User: claims.User(), Expires: claims.Expires, Account: accountOf(claims, claims.Audiences), Content: a.hash(claims.Payload)}
	}
	elsewhere := signed && claims.Node != "" && claims.Node != a.options.NodeName
	a.callers.refuse(key, &c, a.options.Contact.Now(), signed && !elsewhere)
}
