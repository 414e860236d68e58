package access

import (
	"crypto/hmac"
	"crypto/sha256"
	"slices"
	"time"

	"github.com/fxamacker/cbor/v2"
	authenticationv1 "k8s.io/api/authentication/v1"

	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	macSize = 16
	// A grant outlives the token that it was given for by grantExtra, so that a
	// caller whose token rotates is not reviewed each time. One for a token that
	// names no expiry lasts grantLifetime.
	grantExtra    = 24 * time.Hour
	grantLifetime = 30 * 24 * time.Hour
)

const extraPrefix = "authentication.kubernetes.io/"

// podExtras tell one service account's pods apart.
var podExtras = []string{"pod-name", "pod-uid", "node-name", "node-uid"}

// user is an identity, as authorizers see it.
type user struct {
	Name   string              `cbor:"1,keyasint"`
	UID    string              `cbor:"2,keyasint,omitempty"`
	Groups []string            `cbor:"3,keyasint,omitempty"`
	Extra  map[string][]string `cbor:"4,keyasint,omitempty"`
}

// podUserOf leaves out only the token's own ID, since a right outlasts the token that it was given for.
func podUserOf(info authenticationv1.UserInfo) user {
	u := user{Name: info.Username, UID: info.UID, Groups: info.Groups, Extra: map[string][]string{}}
	for key, values := range info.Extra {
		u.Extra[key] = values
	}
	delete(u.Extra, extraPrefix+"credential-id")
	return u
}

// userOf leaves out the pod too, so that one answer serves a DaemonSet's pods on every node.
func userOf(info authenticationv1.UserInfo) user {
	u := podUserOf(info)
	for _, key := range podExtras {
		delete(u.Extra, extraPrefix+key)
	}
	return u
}

// NodeUser is the identity that a kubelet of this name would have.
func NodeUser(node string) authenticationv1.UserInfo {
	return authenticationv1.UserInfo{Username: "system:node:" + node, Groups: []string{"system:nodes", "system:authenticated"}}
}

// caller is a user, with the objects that their credential ends with.
type caller struct {
	User      user             `cbor:"1,keyasint"`
	Namespace string           `cbor:"2,keyasint,omitempty"`
	Bound     []satoken.Object `cbor:"3,keyasint,omitempty"`
}

// claims are what a grant says: that the node has shown this caller's credential.
// What the caller may do is always the apiserver's word of today. Nodes store
// grants, so the encoding must stay readable.
type claims struct {
	Caller caller         `cbor:"1,keyasint"`
	Scope  protocol.Scope `cbor:"2,keyasint"`
	// Expires is in Unix seconds. It is 0 for the node's own grants.
	Expires int64 `cbor:"3,keyasint,omitempty"`
	// Standing are the verbs of a right that a node has for being a node, or for its pods.
	Standing []string `cbor:"4,keyasint,omitempty"`
	// FromRBAC are the verbs that RBAC gave, and so can take back while another authorizer fails.
	FromRBAC []string `cbor:"5,keyasint,omitempty"`
}

// claimsOf is for a token that the apiserver has taken. told is what the token says of itself, if anything.
func claimsOf(info authenticationv1.UserInfo, told *satoken.Claims) claims {
	c := claims{Caller: caller{User: userOf(info)}, Expires: time.Now().Add(grantLifetime).Truncate(grantExtra).Unix()}
	if told == nil {
		return c
	}
	// An authenticator may take a token long after the expiry that it names.
	if expires := time.Unix(told.Expires, 0); time.Since(expires) < time.Hour {
		c.Expires = expires.Add(grantExtra).Unix()
	}
	if told.User() == info.Username {
		c.Caller.Namespace, c.Caller.Bound = told.Namespace, told.Bound
	}
	return c
}

// standing says whether the Node authorizer gives a node a scope for being one, whatever pods it has.
// Each node's must be asked for alone, and they hardly ever end, so they resume at once and are checked at leisure.
func standing(node string, scope *selector.Selector) bool {
	switch scope.GVR().GroupResource().String() {
	case "nodes", "csinodes.storage.k8s.io":
		return scope.Exact(selector.NameField) == node
	case "pods", "resourceslices.resource.k8s.io":
		return scope.Exact(selector.NodeField) == node
	case "services", "csidrivers.storage.k8s.io", "runtimeclasses.node.k8s.io":
		return scope.Scope() == scope.Widen(false).Scope()
	}
	return false
}

// expired is never true of a grant that ends with a pod which the cloud can see, so that one outlasts any outage.
func (r *Reviewer) expired(node string, c *claims) bool {
	if c.Expires == 0 || time.Now().Unix() <= c.Expires {
		return false
	}
	return !slices.ContainsFunc(bindingsOf(node, c.Caller), func(b binding) bool { return b.Resource == "pods" && !r.bindings.unseen(b) })
}

var canonical, _ = cbor.CoreDetEncOptions().EncMode() // the options are valid

func encode[T user | caller | claims](value T) []byte {
	encoded, _ := canonical.Marshal(value) // plain fields only
	return encoded
}

// identity is the same for one pod's successive tokens.
func (c caller) identity() []byte {
	sum := sha256.Sum256(encode(c))
	return sum[:macSize]
}

// Signature returns the start of a node's grant with a body.
func (r *Reviewer) Signature(node string, body []byte) []byte {
	mac := hmac.New(sha256.New, r.key())
	mac.Write([]byte(node + "\x00"))
	mac.Write(body)
	return mac.Sum(nil)[:macSize]
}

func (r *Reviewer) sign(node string, c claims) []byte {
	body := encode(c)
	return append(r.Signature(node, body), body...)
}

var errGrantExpired = protocol.ForeignGrant.Because("the grant has expired")

func (r *Reviewer) verify(node string, grant []byte) (c claims, scope *selector.Selector, err error) {
	if len(grant) < macSize || !hmac.Equal(grant[:macSize], r.Signature(node, grant[macSize:])) || cbor.Unmarshal(grant[macSize:], &c) != nil {
		return c, nil, protocol.ForeignGrant.Because("the grant was not given to this node by this cloud")
	}
	scope, err = selector.Parse(c.Scope)
	return c, scope, err
}
