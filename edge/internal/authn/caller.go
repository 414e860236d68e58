package authn

import (
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/internal/satoken"
)

// caller is a credential that the apiserver has accepted or, if Ended, a token of a pod's that it has refused.
type caller struct {
	User     string `json:"user"`
	Identity string `json:"identity"`
	// Expires is in Unix seconds, and 0 if the token does not say.
	Expires int64 `json:"expires,omitempty"`
	// Account is set for a service account's token.
	Account *account `json:"account,omitempty"`
	// Content is the hash of what a JSON Web Token says, which all its spellings share.
	Content string `json:"content,omitempty"`
	// SignedBy is the ID of the cluster's key that signed the token, if one did.
	SignedBy string `json:"signedBy,omitempty"`
	// Tracked and Personal are as in a Verdict.
	Tracked  bool `json:"tracked,omitempty"`
	Personal bool `json:"personal,omitempty"`
	// Info is the apiserver's last answer to the caller's own "who am I", for a token that does not tell.
	Info *authenticationv1.UserInfo `json:"info,omitempty"`

	Ended bool `json:"ended,omitempty"`
	// UpTo confines a refusal to the tokens that expire no later. An expired token says nothing of its successors.
	UpTo int64 `json:"upTo,omitempty"`

	revoked            chan struct{}
	usedAt, reviewedAt time.Time
}

func (c *caller) expiry() time.Time { return unixOrZero(c.Expires) }

func (c *caller) expired(now time.Time) bool { return c.Expires != 0 && now.After(c.expiry()) }

func (c *caller) principal() *Principal {
	return &Principal{User: c.User, ServiceAccount: c.Account != nil, Identities: []string{c.Identity}, Revoked: c.revoked}
}

// account is what the node keeps of a service account's token.
type account struct {
	UID string `json:"uid"`
	// Binding is the UID of the object that the token ends with, if any.
	Binding   string   `json:"binding,omitempty"`
	Issuer    string   `json:"issuer"`
	Audiences []string `json:"audiences,omitempty"`
}

func accountOf(claims *satoken.Claims, audiences []string) *account {
	a := &account{UID: claims.Bound[0].UID, Issuer: claims.Issuer, Audiences: audiences}
	if len(claims.Bound) > 1 {
		a.Binding = claims.Bound[1].UID
	}
	return a
}

// audience is who a token is from, and who it is for.
type audience struct{ issuer, name string }

func (a *account) isFor(accepted map[audience]struct{}) bool {
	return slices.ContainsFunc(a.Audiences, func(name string) bool {
		_, is := accepted[audience{a.Issuer, name}]
		return is
	})
}
