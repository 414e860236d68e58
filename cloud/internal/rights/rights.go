// Package rights owns the cloud's own permissions: which it needs, and which of them it lacks.
package rights

import (
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// Right is one verb on a resource, or on a Path that is no resource's.
type Right struct {
	Verb string
	// Resource may name a subresource, after a slash.
	Resource schema.GroupResource
	// Namespace and Name are empty for all.
	Namespace, Name string
	Path            string
}

// To returns a right for each verb.
func To(resource schema.GroupResource, namespace string, verbs ...string) []Right {
	all := make([]Right, len(verbs))
	for i, verb := range verbs {
		all[i] = Right{Verb: verb, Resource: resource, Namespace: namespace}
	}
	return all
}

func (r Right) String() string {
	text := r.Verb + " " + r.Path + r.Resource.String()
	if r.Name != "" {
		text += " named " + r.Name
	}
	if r.Namespace != "" {
		text += " in " + r.Namespace
	}
	return text
}

// Describe lists rights for a reader.
func Describe(all []Right) string {
	texts := make([]string, len(all))
	for i, right := range all {
		texts[i] = right.String()
	}
	return strings.Join(texts, ", ")
}

// Missing returns those of some rights that the apiserver denies the cloud. It fails if the apiserver cannot say.
func Missing(ctx context.Context, c *cluster.Cluster, wanted []Right) (missing []Right, err error) {
	if err := c.Ready(ctx); err != nil {
		return nil, err
	}
	for _, right := range wanted {
		allowed, err := right.ask(ctx, c)
		if err != nil {
			return nil, err
		}
		if !allowed {
			missing = append(missing, right)
		}
	}
	return missing, nil
}

func (r Right) ask(ctx context.Context, c *cluster.Cluster) (allowed bool, err error) {
	ctx, cancel := context.WithTimeout(cluster.Quiet(ctx), cluster.Timeout)
	defer cancel()
	review, err := c.Typed.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, r.review(), metav1.CreateOptions{})
	if err != nil {
		return false, err
	}
	if status := review.Status; !status.Allowed && !status.Denied && status.EvaluationError != "" {
		return false, fmt.Errorf("the apiserver cannot say whether the cloud may %s: %s", r, status.EvaluationError)
	}
	return review.Status.Allowed, nil
}

func (r Right) review() *authorizationv1.SelfSubjectAccessReview {
	review := &authorizationv1.SelfSubjectAccessReview{}
	if r.Path != "" {
		review.Spec.NonResourceAttributes = &authorizationv1.NonResourceAttributes{Verb: r.Verb, Path: r.Path}
		return review
	}
	resource, subresource, _ := strings.Cut(r.Resource.Resource, "/")
	review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
		Verb: r.Verb, Namespace: r.Namespace, Name: r.Name, Group: r.Resource.Group, Resource: resource, Subresource: subresource,
	}
	return review
}
