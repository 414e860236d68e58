package gate

import (
	"context"
	"slices"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/internal/issuer"
)

// Outage says why the offline rules apply, or returns nil.
func (g *Gate) Outage() error { return g.contact.Lost() }

// UntilOutage returns a context that ends when the offline rules begin to apply.
func (g *Gate) UntilOutage(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		defer cancel()
		for {
			_, changed := g.uplink.State()
			if g.contact.IsLost() {
				return
			}
			select {
			case <-changed:
			case <-ctx.Done():
				return
			}
		}
	}()
	return ctx, cancel
}

// OfflineCaller returns all that the offline rules make of a credential, or nil if they do not take it.
func (g *Gate) OfflineCaller(credential authn.Credential) *offline.Caller {
	caller := &offline.Caller{}
	var principal *authn.Principal
	if credential != (authn.Credential{}) {
		if principal = g.offlinePrincipal(credential); principal == nil {
			return nil
		}
		caller.User, caller.Whole = g.authn.UserInfo(credential, principal)
		caller.Rights = g.authz.Rights(principal)
	}
	caller.IssuerPaths = slices.DeleteFunc(issuer.Paths(), func(path string) bool { return !g.issuer.Allows(principal, path) })
	return caller
}

// offlinePrincipal takes whom Admit would, with the rights that a service account's pods share.
func (g *Gate) offlinePrincipal(credential authn.Credential) *authn.Principal {
	if len(credential.Token) > maxToken {
		return nil
	}
	if principal := g.authn.Offline(credential); principal != nil {
		return principal
	}
	return g.authn.Known(credential)
}

// LearnUser hears whom the apiserver has told a caller that it is.
func (g *Gate) LearnUser(ctx context.Context, credential authn.Credential, info *authenticationv1.UserInfo) {
	if principal := g.reviewed(ctx, credential); principal != nil {
		g.authn.Remember(credential, principal, info)
	}
}

// LearnIssuerRead hears that the apiserver has given a caller one of the issuer's documents or, if that is nil, has refused it.
func (g *Gate) LearnIssuerRead(ctx context.Context, credential authn.Credential, path string, document []byte) {
	if credential == (authn.Credential{}) {
		g.issuer.Learn(nil, path, document)
	} else if principal := g.reviewed(ctx, credential); principal != nil {
		g.issuer.Learn(principal, path, document)
	}
}

// reviewed makes a credential known, if that takes no longer than an answer which is at hand can wait.
func (g *Gate) reviewed(ctx context.Context, credential authn.Credential) *authn.Principal {
	if credential == (authn.Credential{}) || len(credential.Token) > maxToken {
		return nil
	}
	if principal := g.authn.Known(credential); principal != nil {
		return principal
	}
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	admitted, err := g.ask(ctx, question{credential: credential})
	if err != nil {
		return nil
	}
	return admitted.principal
}
