// Package authn turns a request's credential into a principal. The apiserver's
// answers are stored, so known callers never wait for the link, and the cloud says
// when one no longer holds. A token itself is never stored.
package authn

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/satoken"
)

// Credential is what a request came with: a token, or something that has shown it to be the node's own.
type Credential struct {
	Token  string
	AsNode bool
	// Kubelet adds to AsNode that it is the kubelet's, which only root on the node has.
	Kubelet bool
}

// Principal is who a credential belongs to.
type Principal struct {
	User string
	// ServiceAccount says that the credential is a token which the cluster has issued to one.
	ServiceAccount bool
	// Identities are those whose rights it has. Unless the offline rules have given it, that is its own alone.
	Identities []string
	// Revoked is closed when the credential is. It is nil if the offline rules have given the principal.
	Revoked <-chan struct{}
}

// Options are an authenticator's parts and settings.
type Options struct {
	NodeName string
	// Key makes the stored hashes of tokens useless on their own.
	Key     []byte
	Store   *store.Store
	Uplink  *uplink.Uplink
	Contact *contact.Tracker
	// SigningKeys returns the cluster's JSON Web Key Set, or nil.
	SigningKeys func() []byte
	// PodGone says whether the node's views show that a token's pod has gone.
	PodGone func(*satoken.Claims) bool
	// HoldsRight says whether the cloud watches over some right of an identity's, and so over its pod.
	HoldsRight func(identity string) bool
	// Orphaned hears of an identity that has no credential left.
	Orphaned func(identity string)
	// NodeTokens is nil unless the kubelet is behind the edge.
	NodeTokens NodeTokens
}

// Authenticator knows the node's callers.
type Authenticator struct {
	options   Options
	callers   *callers
	verifier  *verifier
	lanes     *lanes
	followers *followers
}

// New loads what the node knew.
func New(options Options) *Authenticator {
	a := &Authenticator{options: options, callers: loadCallers(options.Store, options.Orphaned), verifier: &verifier{published: options.SigningKeys}, lanes: newLanes()}
	a.followers = newFollowers(a)
	return a
}

// Run follows the tokens in use until ctx ends.
func (a *Authenticator) Run(ctx context.Context) error {
	<-ctx.Done()
	a.followers.background.Stop()
	return nil
}

// Key is the same for equal credentials, and gives none away.
func (a *Authenticator) Key(credential Credential) string {
	if credential.AsNode {
		return "node"
	}
	return a.hash(credential.Token)
}

func (a *Authenticator) hash(text string) string {
	mac := hmac.New(sha256.New, a.options.Key)
	mac.Write([]byte(text))
	return hex.EncodeToString(mac.Sum(nil))
}

// Known returns the principal of a credential that the apiserver has accepted and that has not ended, or nil. It never waits.
func (a *Authenticator) Known(credential Credential) *Principal {
	key := a.Key(credential)
	c, found := a.callers.use(key)
	if !found {
		return nil
	}
	if credential.AsNode {
		return c.principal()
	}
	outage, inOutage := a.options.Contact.Outage()
	if c.expired(outage.Now) || a.verifier.withdrawn(c.SignedBy) || inOutage && !outage.Keeps(c.expiry()) {
		return nil
	}
	a.followers.follow(key, credential.Token)
	return c.principal()
}

// Stranger says that nothing speaks for a credential: it is not known, and no token that the cluster has signed for the apiserver.
func (a *Authenticator) Stranger(credential Credential) bool { return a.askerOf(credential) == "" }

// StrangersTurn waits until so many bytes of a stranger's request may go on the link.
func (a *Authenticator) StrangersTurn(ctx context.Context, bytes int) (done func(), err error) {
	return a.lanes.enter(ctx, "", bytes)
}

// askerOf returns whose share a credential's reviews take, or "" for a stranger.
func (a *Authenticator) askerOf(credential Credential) string {
	if credential.AsNode {
		return "node"
	}
	if c, found := a.callers.get(a.Key(credential)); found {
		return c.Identity
	}
	claims := satoken.Read(credential.Token)
	if claims == nil || claims.User() == "" || claims.Expires != 0 && claims.Expires < a.options.Contact.Now().Unix() {
		return ""
	}
	account := accountOf(claims, claims.Audiences)
	if a.callers.meantForOthers(account) || a.callers.refused(account, claims.Expires) || a.verifier.keyOf(credential.Token) == "" {
		return ""
	}
	return account.UID
}

// UserOf names the holder of a credential, as far as the node knows them. It gives no right.
func (a *Authenticator) UserOf(token string, asNode bool) string {
	credential := Credential{Token: token, AsNode: asNode}
	switch c, found := a.callers.get(a.Key(credential)); {
	case asNode:
		return "system:node:" + a.options.NodeName
	case found:
		return c.User
	case token == "":
		return "system:anonymous"
	}
	if claims := satoken.Read(token); claims != nil && !a.Stranger(credential) {
		return claims.User()
	}
	return "(tokens that have read nothing)"
}

// Watching keeps a token followed for as long as ctx lasts, so that its revocation ends a watch.
func (a *Authenticator) Watching(ctx context.Context, credential Credential) {
	if !credential.AsNode {
		a.followers.watch(ctx, a.Key(credential), credential.Token)
	}
}

// IdentitiesOf returns those of the accepted credentials whose users fit.
func (a *Authenticator) IdentitiesOf(fits func(user string) bool) []string {
	return a.callers.identitiesOf(fits)
}

// Gone ends an identity whose pod, service account or token Secret was deleted.
func (a *Authenticator) Gone(identity string) { a.callers.endIdentity(identity) }

// Offline says who a caller is by the offline rules, or returns nil.
func (a *Authenticator) Offline(credential Credential) *Principal {
	outage, _ := a.options.Contact.Outage()
	c, found := a.callers.get(a.Key(credential))
	switch {
	case !found && a.signedByNode(credential.Token):
		return a.holderOf(credential.Token)
	case !found:
		return a.unseen(credential.Token, outage)
	case !credential.AsNode && !outage.Keeps(c.expiry()) || a.verifier.withdrawn(c.SignedBy):
		return nil
	case c.Account == nil:
		return &Principal{User: c.User, Identities: []string{c.Identity}}
	}
	if claims := satoken.Read(credential.Token); claims.Pod() != nil && a.options.PodGone(claims) {
		return nil
	}
	return &Principal{User: c.User, ServiceAccount: true, Identities: a.callers.lendersTo(c.Account)}
}

func (a *Authenticator) unseen(token string, outage offline.Outage) *Principal {
	claims := satoken.Read(token)
	if claims == nil || claims.User() == "" {
		return nil
	}
	account := accountOf(claims, claims.Audiences)
	facts := offline.UnseenToken{
		Signed:       a.verifier.keyOf(token) != "",
		ForAPIServer: a.callers.vouchFor(account),
		ForPodHere:   claims.Pod() != nil && (claims.Node == "" || claims.Node == a.options.NodeName),
		Expires:      unixOrZero(claims.Expires),
	}
	// The last fact may take the disk.
	if !outage.Admits(facts) {
		return nil
	}
	facts.PodGone = a.callers.refused(account, claims.Expires) || a.callers.refusedByKey(a.hash(token)) || a.options.PodGone(claims)
	if !outage.Admits(facts) {
		return nil
	}
	return &Principal{User: claims.User(), ServiceAccount: true, Identities: a.callers.lendersTo(account)}
}

func unixOrZero(seconds int64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	return time.Unix(seconds, 0)
}
