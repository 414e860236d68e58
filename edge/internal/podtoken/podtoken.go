// Package podtoken answers the kubelet's requests for its pods' tokens in an outage, without which no pod would start.
//
// The answer is a stored token of the apiserver's, or one that the node signs. That works at this edge alone, for as
// long as its pod is there. Whenever the apiserver is within reach, it is shown its own token for the same pod instead.
package podtoken

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/edge/internal/pods"
	"github.com/metarelay/metarelay/edge/internal/seal"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/satoken"
)

const (
	// A stored token is given for use at the edge if it outlasts any likely outage. A pod may hold on to it, and it cannot be exchanged.
	longLived = 60 * 24 * time.Hour
	// askAgainIn is the expiry that the kubelet is told, so that it asks again each time it looks at the pod.
	askAgainIn = 2 * time.Minute
)

// Options are the parts that tokens need.
type Options struct {
	Node string
	// Key signs the node's tokens, and seals the stored ones.
	Key   []byte
	Store *store.Store
	Pods  *pods.Table
	// Post sends JSON to the apiserver as the kubelet.
	Post func(ctx context.Context, uri string, body []byte) ([]byte, error)
	// Now is the cluster's time.
	Now func() time.Time
}

// Tokens gives, knows and exchanges them. It implements authn.NodeTokens.
type Tokens struct {
	options   Options
	signer    signer
	stored    *stored
	exchanges *exchanges
}

// New loads the stored tokens.
func New(options Options) (*Tokens, error) {
	sealing, err := seal.NewKey(options.Key)
	if err != nil {
		return nil, err
	}
	return &Tokens{options: options, signer: signer{options.Node, options.Key}, stored: loadStored(options.Store, sealing), exchanges: newExchanges(options.Post)}, nil
}

// Run forgets the tokens of pods that have gone, until ctx ends.
func (t *Tokens) Run(ctx context.Context) error {
	for {
		present := t.options.Pods.Current()
		if present.Loaded {
			t.stored.keepOnly(func(pod string) bool { return present.Find(pod) != nil })
		}
		select {
		case <-present.Replaced:
		case <-ctx.Done():
			return nil
		}
	}
}

func podOf(request *authenticationv1.TokenRequest) *authenticationv1.BoundObjectReference {
	if bound := request.Spec.BoundObjectRef; bound != nil && bound.Kind == "Pod" && bound.UID != "" {
		return bound
	}
	return nil
}

// Learn takes the token that the apiserver has given for a request.
func (t *Tokens) Learn(request *authenticationv1.TokenRequest, token string) {
	if pod := podOf(request); pod != nil {
		t.stored.put(string(pod.UID), request.Spec, token, t.options.Now())
	}
}

// Answer is the node's own answer to a request for a token of a service account. That must be the account of a pod on the node.
func (t *Tokens) Answer(namespace, account string, request *authenticationv1.TokenRequest) (*authenticationv1.TokenRequest, error) {
	bound := podOf(request)
	if bound == nil {
		return nil, errors.New("the token is not bound to a pod")
	}
	pod := t.options.Pods.Loaded().Find(string(bound.UID))
	if pod == nil || pod.Namespace != namespace || pod.Name != bound.Name || pod.Account != account {
		return nil, fmt.Errorf("the node knows no pod %q of that service account", bound.Name)
	}
	token, err := t.tokenFor(pod, request.Spec)
	if err != nil {
		return nil, err
	}
	answer := request.DeepCopy()
	answer.TypeMeta = metav1.TypeMeta{Kind: "TokenRequest", APIVersion: authenticationv1.SchemeGroupVersion.String()}
	answer.Name, answer.Namespace = account, namespace
	answer.Spec.ExpirationSeconds = new(int64(lifetimeOf(request.Spec).Seconds()))
	// The kubelet goes by the node's clock.
	answer.Status = authenticationv1.TokenRequestStatus{Token: token, ExpirationTimestamp: metav1.NewTime(time.Now().Add(askAgainIn))}
	return answer, nil
}

func lifetimeOf(spec authenticationv1.TokenRequestSpec) time.Duration {
	if spec.ExpirationSeconds == nil {
		return time.Hour
	}
	return time.Duration(min(*spec.ExpirationSeconds, 1<<32)) * time.Second
}

// tokenFor prefers a real token that has any life left where it is meant for somebody else than the edge.
func (t *Tokens) tokenFor(pod *pods.Pod, spec authenticationv1.TokenRequestSpec) (string, error) {
	needed, now := longLived, t.options.Now()
	if token := t.stored.get(pod.UID, spec); token != "" {
		claims := satoken.Read(token)
		forOthers := len(spec.Audiences) > 0 && !slices.Contains(spec.Audiences, claims.Issuer)
		if forOthers || pod.OptedOut() || pod.Direct {
			needed = askAgainIn
		}
		if time.Unix(claims.Expires, 0).Sub(now) > needed {
			return token, nil
		}
	}
	return t.signer.sign(pod, spec.Audiences, now, lifetimeOf(spec))
}

// Signed implements authn.NodeTokens.
func (t *Tokens) Signed(token string) bool { return t.signer.signed(token) }

// Claims implements authn.NodeTokens.
func (t *Tokens) Claims(token string) *satoken.Claims {
	if !t.Signed(token) {
		return nil
	}
	claims := satoken.Read(token)
	if t.options.Pods.Loaded().Find(claims.Pod().UID) == nil {
		return nil
	}
	return claims
}

// Exchange implements authn.NodeTokens.
func (t *Tokens) Exchange(ctx context.Context, token string) (string, error) {
	claims := t.Claims(token)
	if claims == nil {
		return "", nil
	}
	return t.exchanges.tokenFor(ctx, claims)
}
