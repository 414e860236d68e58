package reconcile

import (
	"context"
	"fmt"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
)

// Right is one verb on a resource, in a namespace or, with "", in all.
type Right struct {
	Verb, Namespace string
	Resource        schema.GroupResource
}

// Rights returns a right for each verb.
func Rights(resource schema.GroupResource, namespace string, verbs ...string) []Right {
	rights := make([]Right, len(verbs))
	for i, verb := range verbs {
		rights[i] = Right{verb, namespace, resource}
	}
	return rights
}

func (r Right) String() string {
	if r.Namespace == "" {
		return r.Verb + " " + r.Resource.String()
	}
	return r.Verb + " " + r.Resource.String() + " in " + r.Namespace
}

// AwaitRights waits until the cloud has the rights, and says once which it lacks. It returns false if ctx ends first.
func AwaitRights(ctx context.Context, c *cluster.Cluster, controller string, rights []Right) bool {
	said := false
	granted := Retry(ctx, func(ctx context.Context) error {
		if err := c.Ready(ctx); err != nil {
			return err
		}
		missing, err := lacking(ctx, c, rights)
		if err != nil || len(missing) == 0 {
			return err
		}
		rights = missing
		if !said {
			klog.InfoS("A controller stays idle until the cloud has the rights for it", "controller", controller, "missing", describe(missing))
			said = true
		}
		return fmt.Errorf("the cloud may not %s", describe(missing))
	})
	if granted && said {
		klog.InfoS("A controller has its rights now", "controller", controller)
	}
	return granted
}

func lacking(ctx context.Context, c *cluster.Cluster, rights []Right) (missing []Right, err error) {
	for _, right := range rights {
		allowed, err := has(ctx, c, right)
		if err != nil {
			return nil, err
		}
		if !allowed {
			missing = append(missing, right)
		}
	}
	return missing, nil
}

func has(ctx context.Context, c *cluster.Cluster, right Right) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	review := &authorizationv1.SelfSubjectAccessReview{}
	review.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
		Verb: right.Verb, Namespace: right.Namespace, Group: right.Resource.Group, Resource: right.Resource.Resource,
	}
	review, err := c.Typed.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, review, metav1.CreateOptions{})
	return err == nil && review.Status.Allowed, err
}

func describe(rights []Right) string {
	texts := make([]string, len(rights))
	for i, right := range rights {
		texts[i] = right.String()
	}
	return strings.Join(texts, ", ")
}
