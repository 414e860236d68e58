package podtoken

import (
	"encoding/base64"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/internal/satoken"
)

// ownHeader begins each of the node's tokens, so that no other costs a check of its signature.
var ownHeader = base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"HS256","kid":"metarelay"}`)) + "."

// signer makes tokens that say what the apiserver's would, since programs read their namespace and account from them.
type signer struct {
	node string
	key  []byte
}

type binding struct {
	Kubernetes struct {
		Namespace      string         `json:"namespace"`
		Node           satoken.Object `json:"node"`
		Pod            satoken.Object `json:"pod"`
		ServiceAccount satoken.Object `json:"serviceaccount"`
	} `json:"kubernetes.io"`
}

func (s signer) sign(pod *pods.Pod, audiences []string, now time.Time, lifetime time.Duration) (string, error) {
	signing, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.HS256, Key: s.key}, (&jose.SignerOptions{}).WithHeader("kid", "metarelay"))
	if err != nil {
		return "", err
	}
	var bound binding
	bound.Kubernetes.Namespace = pod.Namespace
	bound.Kubernetes.Node = satoken.Object{Name: s.node}
	bound.Kubernetes.Pod = satoken.Object{Name: pod.Name, UID: pod.UID}
	bound.Kubernetes.ServiceAccount = satoken.Object{Name: pod.Account}
	return jwt.Signed(signing).Claims(bound).Claims(jwt.Claims{
		Issuer: "metarelay-edge/" + s.node, Subject: "system:serviceaccount:" + pod.Namespace + ":" + pod.Account, Audience: audiences,
		IssuedAt: jwt.NewNumericDate(now), Expiry: jwt.NewNumericDate(now.Add(lifetime)),
	}).Serialize()
}

// signed does not look at the expiry, which only tells a program when to read its file again.
func (s signer) signed(token string) bool {
	if !strings.HasPrefix(token, ownHeader) {
		return false
	}
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.HS256})
	if err != nil || parsed.Claims(s.key) != nil {
		return false
	}
	claims := satoken.Read(token)
	return claims != nil && claims.Pod() != nil
}
