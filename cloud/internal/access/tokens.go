package access

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	authenticationv1 "k8s.io/api/authentication/v1"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/satoken"
)

// A TokenReview has one text for a wrong token and for an authenticator that failed.
// These are Go's words for a failed call. Any other text counts as "no", which is the safe answer.
var authenticatorFailed = regexp.MustCompile(`(Post|Get) "https?://|context deadline exceeded|context canceled|an error on the server|` +
	`the server is currently unable|the server was unable to return a response|the server has received too many requests|` +
	`Internal error occurred|authenticator not initialized`)

// The apiserver's text is left out, since it may quote the token.
var errAuthenticatorFailed = errors.New("an authenticator of the apiserver cannot answer")

// tokens asks TokenReviews.
type tokens struct {
	cluster  *cluster.Cluster
	throttle cluster.Throttle
}

// review returns a status that is not Authenticated for the apiserver's "no".
func (t *tokens) review(ctx context.Context, token string) (*authenticationv1.TokenReviewStatus, error) {
	limited, cancel := context.WithTimeout(cluster.Quiet(ctx), reviewTimeout)
	defer cancel()
	notReady := t.cluster.Ready(limited)
	review := &authenticationv1.TokenReview{}
	err := t.throttle.Do(limited, t.cluster.Typed.AuthenticationV1().RESTClient().Post().Resource("tokenreviews").UseProtobufAsDefault().
		Body(&authenticationv1.TokenReview{Spec: authenticationv1.TokenReviewSpec{Token: token}}), review)
	switch {
	case err != nil:
		t.cluster.Probe(ctx)
		return nil, fmt.Errorf("metarelay-cloud cannot review a token: %w", err)
	case review.Status.Authenticated:
		return &review.Status, nil
	case notReady != nil:
		return nil, notReady
	case authenticatorFailed.MatchString(review.Status.Error) && !ofServiceAccount(token):
		return nil, errAuthenticatorFailed
	}
	return &review.Status, nil
}

// ofServiceAccount marks a token that the apiserver judges by itself, whatever other authenticator fails after that.
func ofServiceAccount(token string) bool {
	told := satoken.Read(token)
	return told != nil && told.User() != ""
}

// ForeignToken says whether a token says of itself that it is for another node.
func ForeignToken(node, token string) bool {
	told := satoken.Read(token)
	if told == nil || told.Node == "" || told.Node == node {
		return false
	}
	klog.InfoS("Refused a token", "node", node, "user", told.User(), "reason", "it is bound to another node", "boundTo", told.Node)
	return true
}
