// Package gate decides, for each read, whether its caller may have it. It asks authn
// and authz what they know, then the cloud, and only in an outage the offline rules.
package gate

import (
	"context"
	"errors"
	"fmt"

	"github.com/metarelay/metarelay/edge/internal/authn"
	"github.com/metarelay/metarelay/edge/internal/authz"
	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const maxToken = 64 << 10

// ErrUndecided means that the apiserver is within reach, but no review has said yes or no. It can be given the request itself.
var ErrUndecided = errors.New("the request could not be reviewed")

// Denied is a refusal. If Unverified is set, the apiserver could not be asked, and that is why.
type Denied struct {
	// User is empty if the caller is not known.
	User       string
	Reason     string
	Unverified error
}

func (d *Denied) Error() string {
	if d.User == "" {
		return "the token is not accepted"
	}
	return fmt.Sprintf("user %q may not read this", d.User)
}

// question is a read or, with no scope, only who the caller is.
type question struct {
	credential authn.Credential
	verb       string
	scope      *selector.Selector
}

// admission is the answer "yes".
type admission struct {
	principal *authn.Principal
	permit    *authz.Permit
	// exchanged is the credential that was reviewed in place of a node's token.
	exchanged authn.Credential
	// provisional says that it is the offline rules' answer.
	provisional bool
}

// Gate admits reads.
type Gate struct {
	authn   *authn.Authenticator
	authz   *authz.Authorizer
	issuer  *authz.IssuerRights
	uplink  *uplink.Uplink
	contact *contact.Tracker
	reviews *reviews
}

// New returns a gate.
func New(authenticator *authn.Authenticator, authorizer *authz.Authorizer, issuer *authz.IssuerRights, u *uplink.Uplink, c *contact.Tracker) *Gate {
	return &Gate{authn: authenticator, authz: authorizer, issuer: issuer, uplink: u, contact: c, reviews: newReviews(authenticator, authorizer)}
}

// Run waits for ctx to end, and then for the reviews under way.
func (g *Gate) Run(ctx context.Context) error {
	<-ctx.Done()
	g.reviews.background.Stop()
	return nil
}

// Admit allows a read or says why not. With no scope, it only asks who the caller is. A watch's pass lasts as long as ctx.
func (g *Gate) Admit(ctx context.Context, credential authn.Credential, verb string, scope *selector.Selector) (*Pass, error) {
	if len(credential.Token) > maxToken {
		return nil, fmt.Errorf("the token is %w of %d bytes", protocol.ErrTooLarge, maxToken)
	}
	q := question{credential, verb, scope}
	admitted, err := g.decide(ctx, q)
	if err != nil {
		return nil, err
	}
	pass := &Pass{User: admitted.principal.User, Only: admitted.permit.Only, gate: g}
	if verb == "watch" {
		pass.attend(ctx, q, admitted)
	}
	return pass, nil
}

// Exchange returns what stands for a credential at the apiserver. Only for a token that the node has signed is that another.
func (g *Gate) Exchange(ctx context.Context, credential authn.Credential) (authn.Credential, error) {
	return exchange(ctx, g.authn, credential)
}

func exchange(ctx context.Context, authenticator *authn.Authenticator, credential authn.Credential) (authn.Credential, error) {
	exchanged, err := authenticator.Exchange(ctx, credential)
	switch {
	case err != nil:
		return credential, fmt.Errorf("%w: the node's token cannot be exchanged: %w", ErrUndecided, err)
	case exchanged != credential && exchanged.Token == "":
		return credential, &Denied{}
	}
	return exchanged, nil
}

// Stranger says that nothing speaks for a credential.
func (g *Gate) Stranger(credential authn.Credential) bool {
	return len(credential.Token) > maxToken || g.authn.Stranger(credential)
}

// StrangersTurn waits until so many bytes of a stranger's request may go on the link.
func (g *Gate) StrangersTurn(ctx context.Context, bytes int) (done func(), err error) {
	return g.authn.StrangersTurn(ctx, bytes)
}

// AsNode asks for the node's own right to hold a scope.
func (g *Gate) AsNode(ctx context.Context, scope *selector.Selector) error {
	_, err := g.ask(ctx, question{authn.Credential{AsNode: true}, "list", scope})
	return err
}

func (g *Gate) decide(ctx context.Context, q question) (*admission, error) {
	if admitted := g.known(q); admitted != nil {
		return admitted, nil
	}
	outage := g.contact.Lost()
	if outage == nil {
		admitted, err := g.ask(ctx, q)
		// A caller can end its own context and still read the answer, so only the link's state brings on the offline rules.
		if outage = g.contact.Lost(); outage == nil || !errors.Is(err, ErrUndecided) {
			return admitted, err
		}
	}
	admitted, denied := g.offline(q, outage)
	if admitted != nil {
		return admitted, nil
	}
	if errors.Is(outage, uplink.ErrClusterDown) {
		return g.askAnyway(ctx, q, denied)
	}
	return nil, denied
}

func (g *Gate) known(q question) *admission {
	principal := g.authn.Known(q.credential)
	if principal == nil {
		return nil
	}
	permit := &authz.Permit{}
	if q.scope != nil {
		permit = g.authz.Known(principal, q.verb, q.scope)
	}
	if permit == nil {
		return nil
	}
	if !g.contact.IsLost() {
		g.reviews.renew(q.credential, principal)
	}
	return &admission{principal: principal, permit: permit}
}

func (g *Gate) offline(q question, outage error) (*admission, *Denied) {
	principal := g.authn.Offline(q.credential)
	if principal == nil {
		return nil, &Denied{Unverified: outage}
	}
	permit := &authz.Permit{}
	if q.scope != nil {
		permit = g.authz.Offline(principal, q.verb, q.scope)
	}
	if permit == nil {
		return nil, &Denied{User: principal.User, Unverified: outage}
	}
	return &admission{principal: principal, permit: permit, provisional: true}, nil
}

// ask waits for a review until it has an answer, or an outage has begun.
func (g *Gate) ask(ctx context.Context, q question) (*admission, error) {
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	answers := g.reviews.begin(ctx, q)
	for {
		_, changed := g.uplink.State()
		if outage := g.contact.Lost(); outage != nil {
			return nil, fmt.Errorf("%w: %w", ErrUndecided, outage)
		}
		select {
		case answer := <-answers:
			return answer.admission, answer.err
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// askAnyway spares a caller a refusal in the moment before the cloud notices that the apiserver is back.
func (g *Gate) askAnyway(ctx context.Context, q question, otherwise *Denied) (*admission, error) {
	ctx, cancel := context.WithTimeout(ctx, shortWait)
	defer cancel()
	select {
	case answer := <-g.reviews.begin(ctx, q):
		if !errors.Is(answer.err, ErrUndecided) {
			return answer.admission, answer.err
		}
	case <-ctx.Done():
	}
	return nil, otherwise
}
