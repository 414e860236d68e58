// Package selfreview answers, in an outage, a caller's questions about its own identity
// and rights. It reads them as the apiserver does, and answers by the offline rules.
package selfreview

import (
	"encoding/json"
	"net/url"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/metarelay/metarelay/edge/internal/offline"
)

// Kind is one of the three questions.
type Kind struct{ gvk schema.GroupVersionKind }

var (
	identity = Kind{authenticationv1.SchemeGroupVersion.WithKind("SelfSubjectReview")}
	access   = Kind{authorizationv1.SchemeGroupVersion.WithKind("SelfSubjectAccessReview")}
	rules    = Kind{authorizationv1.SchemeGroupVersion.WithKind("SelfSubjectRulesReview")}

	kinds = map[schema.GroupVersionResource]Kind{
		authenticationv1.SchemeGroupVersion.WithResource("selfsubjectreviews"):      identity,
		authorizationv1.SchemeGroupVersion.WithResource("selfsubjectaccessreviews"): access,
		authorizationv1.SchemeGroupVersion.WithResource("selfsubjectrulesreviews"):  rules,
	}
)

// KindAt returns the question that is posted to a path.
func KindAt(path string) (Kind, bool) {
	steps := strings.Split(strings.TrimSuffix(path, "/"), "/")
	if len(steps) != 5 || steps[1] != "apis" {
		return Kind{}, false
	}
	kind, found := kinds[schema.GroupVersionResource{Group: steps[2], Version: steps[3], Resource: steps[4]}]
	return kind, found
}

// Request is a question as it came.
type Request struct {
	Kind        Kind
	ContentType string
	Query       url.Values
	Body        []byte
}

// Answer is the review with its status.
type Answer struct {
	JSON     []byte
	Warnings []string
}

// Reviewer answers one caller.
type Reviewer struct {
	Caller *offline.Caller
	// Outage says why the apiserver cannot be asked.
	Outage        error
	ClusterScoped func(schema.GroupResource) bool
	// Paths are those that the node serves to every known caller. One may end in "*".
	Paths []string
}

// Answer fails with the apiserver's Status for a request that is not valid.
func (r Reviewer) Answer(request Request) (*Answer, error) {
	question, warnings, err := decode(request)
	if err != nil {
		return nil, err
	}
	var review runtime.Object
	switch asked := question.(type) {
	case *authorizationv1.SelfSubjectAccessReview:
		if err := validate(asked); err != nil {
			return nil, err
		}
		review = &authorizationv1.SelfSubjectAccessReview{Spec: asked.Spec, Status: r.access(asked.Spec)}
	case *authorizationv1.SelfSubjectRulesReview:
		if asked.Spec.Namespace == "" {
			return nil, apierrors.NewBadRequest("no namespace on request")
		}
		review = &authorizationv1.SelfSubjectRulesReview{Status: r.rules(asked.Spec.Namespace)}
	default:
		review = &authenticationv1.SelfSubjectReview{
			ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.Now()}, Status: authenticationv1.SelfSubjectReviewStatus{UserInfo: r.Caller.User},
		}
		if !r.Caller.Whole {
			warnings = append(warnings, "metarelay knows only this user's name: groups, UID and extras may be missing")
		}
	}
	review.GetObjectKind().SetGroupVersionKind(request.Kind.gvk)
	text, err := json.Marshal(review)
	return &Answer{JSON: text, Warnings: warnings}, err
}

// UserIn returns the user in the apiserver's answer to a SelfSubjectReview, in any format, and nil for another answer.
func UserIn(answer []byte) *authenticationv1.UserInfo {
	decoded, _, err := scheme.Codecs.UniversalDeserializer().Decode(answer, nil, nil)
	review, is := decoded.(*authenticationv1.SelfSubjectReview)
	if err != nil || !is {
		return nil
	}
	return &review.Status.UserInfo
}
