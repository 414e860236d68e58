package authn

import (
	"bytes"
	"encoding/json"
	"sync/atomic"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
)

// verifier checks signatures against the cluster's published keys. It takes no lock.
type verifier struct {
	published func() []byte
	parsed    atomic.Pointer[keySet]
}

type keySet struct {
	text []byte
	keys jose.JSONWebKeySet
}

func (v *verifier) keys() *jose.JSONWebKeySet {
	text, set := v.published(), v.parsed.Load()
	if set == nil || !bytes.Equal(set.text, text) {
		set = &keySet{text: text}
		_ = json.Unmarshal(text, &set.keys) // without keys, nothing verifies
		v.parsed.Store(set)
	}
	return &set.keys
}

// keyOf returns the ID of the key that has signed a token, or "".
func (v *verifier) keyOf(token string) string {
	signed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512})
	if err != nil || signed.Claims(v.keys()) != nil {
		return ""
	}
	return signed.Headers[0].KeyID
}

// withdrawn says whether a key has left the published ones.
func (v *verifier) withdrawn(id string) bool {
	set := v.keys()
	return id != "" && len(set.Keys) > 0 && len(set.Key(id)) == 0
}
