package access

import (
	"encoding/json"
	"slices"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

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

// vouchesFor says whether a token that the apiserver took shows that another is
// meant for the apiserver too. The same keys sign tokens for other audiences.
func (a *account) vouchesFor(other *account) bool {
	return a.Issuer == other.Issuer && slices.ContainsFunc(other.Audiences, func(audience string) bool { return slices.Contains(a.Audiences, audience) })
}

// describeToken reads a token that the apiserver has taken.
func describeToken(token string, verdict *protocol.Verdict) (expires int64, a *account) {
	claims := satoken.Read(token)
	if claims == nil {
		return 0, nil
	}
	if claims.User() == verdict.User {
		a = accountOf(claims, verdict.Audiences)
	}
	return claims.Expires, a
}

// verify returns the caller behind a service account's token that the cluster's keys have signed.
func (g *Guard) verify(token string) *caller {
	claims := satoken.Read(token)
	if claims == nil || claims.User() == "" || claims.Expires == 0 || claims.Node != "" && claims.Node != g.options.NodeName {
		return nil
	}
	signed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512})
	var keys jose.JSONWebKeySet
	if err != nil || json.Unmarshal(g.options.Keys(), &keys) != nil || signed.Claims(keys) != nil {
		return nil
	}
	return &caller{User: claims.User(), Expires: claims.Expires, Account: accountOf(claims, claims.Audiences)}
}
