package discovery

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/client-go/rest"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/internal/issuer"
)

// reviewer asks the apiserver what a whole class of callers may read. It is for one goroutine at a time.
type reviewer struct {
	cluster *cluster.Cluster
	// anonymous is made when it is first needed, which in most clusters is never.
	anonymous http.RoundTripper
}

// memberOf returns a user who is in the class's groups, and whom no rule names.
func memberOf(class issuer.Class) authorizationv1.SubjectAccessReviewSpec {
	member := authorizationv1.SubjectAccessReviewSpec{Groups: []string{string(class)}}
	switch class {
	case issuer.ServiceAccounts:
		member.User = "metarelay:any-service-account"
		member.Groups = append(member.Groups, string(issuer.OtherUsers))
	case issuer.OtherUsers:
		member.User = "metarelay:any-user"
	case issuer.Anonymous:
		member.User = "system:anonymous"
	}
	return member
}

func (r *reviewer) allows(ctx context.Context, access issuer.Access) (bool, error) {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	if err := r.cluster.Ready(ctx); err != nil {
		return false, err
	}
	question := &authorizationv1.SubjectAccessReview{Spec: memberOf(access.Class)}
	question.Spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{Path: access.Path, Verb: "get"}
	answer := &authorizationv1.SubjectAccessReview{}
	err := r.cluster.Typed.AuthorizationV1().RESTClient().Post().Resource("subjectaccessreviews").MaxRetries(0).Body(question).Do(ctx).Into(answer)
	switch status := answer.Status; {
	case err != nil:
		return false, err
	case status.Allowed && access.Class == issuer.Anonymous:
		return r.servedWithoutToken(ctx, access.Path)
	case !status.Allowed && !status.Denied && status.EvaluationError != "":
		return false, errors.New(status.EvaluationError)
	}
	return answer.Status.Allowed, nil
}

// servedWithoutToken tries it, since an apiserver may turn anonymous callers away before any authorizer hears of them.
func (r *reviewer) servedWithoutToken(ctx context.Context, path string) (served bool, err error) {
	if r.anonymous == nil {
		if r.anonymous, err = rest.TransportFor(rest.AnonymousClientConfig(r.cluster.Config)); err != nil {
			return false, err
		}
	}
	base, _, err := rest.DefaultServerUrlFor(r.cluster.Config)
	if err != nil {
		return false, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, base.JoinPath(path).String(), nil)
	if err != nil {
		return false, err
	}
	response, err := r.anonymous.RoundTrip(request)
	if err != nil {
		return false, err
	}
	defer response.Body.Close()
	if code := response.StatusCode; code == http.StatusTooManyRequests || code >= http.StatusInternalServerError {
		return false, fmt.Errorf("the apiserver answered %d", code)
	}
	return response.StatusCode == http.StatusOK, nil
}
