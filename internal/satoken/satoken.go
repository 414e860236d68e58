// Package satoken reads what a service account's token says about itself. It
// checks no signature: believe it only of a token that has been verified.
package satoken

import (
	"encoding/base64"
	"encoding/json"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4/jwt"
	"github.com/tidwall/gjson"
)

// Claims are those of any JSON Web Token, with a service account's own where it has them.
type Claims struct {
	Issuer    string
	Audiences []string
	// Expires and IssuedAt are in Unix seconds, and 0 if the token does not say.
	Expires, IssuedAt int64
	// Payload is all that the token says, however it is spelled.
	Payload string
	// Namespace is the service account's.
	Namespace string
	// Bound is the service account and, if there is one, the object that the token ends with.
	Bound []Object
	// Node is the node that the token is bound to, by itself or through its pod.
	Node string
}

// Object is an object of the core group.
type Object struct {
	Resource string `cbor:"1,keyasint" json:"-"`
	Name     string `cbor:"2,keyasint" json:"name"`
	UID      string `cbor:"3,keyasint" json:"uid"`
}

// User returns the service account's user name, or "" for another kind of token.
func (c *Claims) User() string {
	if len(c.Bound) == 0 {
		return ""
	}
	return "system:serviceaccount:" + c.Namespace + ":" + c.Bound[0].Name
}

// Pod returns the pod that the token is bound to, or nil.
func (c *Claims) Pod() *Object {
	if len(c.Bound) < 2 || c.Bound[1].Resource != "pods" {
		return nil
	}
	return &c.Bound[1]
}

// deletionLeeway is how long past its deletion time the apiserver still takes an object's tokens.
const deletionLeeway = time.Minute

// DeletionOf returns the deletionTimestamp in an object's JSON, or the zero time.
func DeletionOf(object []byte) time.Time {
	if deleted := gjson.GetBytes(object, "metadata.deletionTimestamp"); deleted.Exists() {
		return deleted.Time()
	}
	return time.Time{}
}

// EndedByDeletion says whether an object has been terminating for so long that its tokens have ended.
func EndedByDeletion(deletion, now time.Time) bool {
	return !deletion.IsZero() && now.Sub(deletion) > deletionLeeway
}

type payload struct {
	jwt.Claims
	Kubernetes struct {
		Namespace      string `json:"namespace"`
		ServiceAccount Object `json:"serviceaccount"`
		Pod            Object `json:"pod"`
		Secret         Object `json:"secret"`
		Node           Object `json:"node"`
	} `json:"kubernetes.io"`

	// A token from a Secret has these instead.
	LegacyNamespace string `json:"kubernetes.io/serviceaccount/namespace"`
	LegacyName      string `json:"kubernetes.io/serviceaccount/service-account.name"`
	LegacyUID       string `json:"kubernetes.io/serviceaccount/service-account.uid"`
	LegacySecret    string `json:"kubernetes.io/serviceaccount/secret.name"`
}

// Read returns nil for what is no JSON Web Token.
func Read(token string) *Claims {
	parts := strings.SplitN(token, ".", 4)
	if len(parts) != 3 {
		return nil
	}
	var p payload
	text, err := base64.RawURLEncoding.DecodeString(parts[1])
	if err != nil || json.Unmarshal(text, &p) != nil {
		return nil
	}
	k := p.Kubernetes
	if p.LegacyName != "" {
		k.Namespace, k.ServiceAccount, k.Secret = p.LegacyNamespace, Object{Name: p.LegacyName, UID: p.LegacyUID}, Object{Name: p.LegacySecret}
	}
	c := &Claims{Issuer: p.Issuer, Audiences: p.Audience, Namespace: k.Namespace, Node: k.Node.Name, Payload: string(text)}
	if p.Expiry != nil {
		c.Expires = int64(*p.Expiry)
	}
	if p.IssuedAt != nil {
		c.IssuedAt = int64(*p.IssuedAt)
	}
	if k.ServiceAccount.Name == "" {
		return c
	}
	k.ServiceAccount.Resource, k.Pod.Resource, k.Secret.Resource, k.Node.Resource = "serviceaccounts", "pods", "secrets", "nodes"
	c.Bound = []Object{k.ServiceAccount}
	for _, object := range []Object{k.Pod, k.Secret, k.Node} {
		if object.Name != "" {
			c.Bound = append(c.Bound, object)
			break
		}
	}
	return c
}
