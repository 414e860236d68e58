package access

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	maxDecisions = 1 << 16
	allowedFor   = 5 * time.Second
	deniedFor    = time.Second
)

type decision struct {
	allowed bool
	reason  string
}

// decisions asks SubjectAccessReviews, each once for all who want it at about the same time.
type decisions struct {
	cluster *cluster.Cluster
	recent  *cache.LRUExpireCache
	asking  singleflight.Group
	// epoch is part of each key, so that an answer from before a change is never used after it.
	epoch atomic.Int64
}

func newDecisions(c *cluster.Cluster) *decisions {
	return &decisions{cluster: c, recent: cache.NewLRUExpireCache(maxDecisions)}
}

func (d *decisions) forgetAll() { d.epoch.Add(1) }

// permissions is what a user may do in a scope.
type permissions struct {
	verbs []string
	// fromRBAC says that some verb may go when RBAC changes, and fromOthers that some may go at any time.
	fromRBAC, fromOthers bool
}

func (d *decisions) verbs(ctx context.Context, u user, scope *selector.Selector, candidates []string) (permissions, error) {
	var may permissions
	for _, verb := range candidates {
		// A get has no selectors, so a right to get says nothing of a scope that has some.
		if verb == "get" && scope.Scope() != scope.Unfiltered().Scope() {
			continue
		}
		answer, err := d.decide(ctx, u, verb, scope)
		if err != nil {
			return may, err
		}
		if answer.allowed {
			may.verbs = append(may.verbs, verb)
			byRBAC := strings.HasPrefix(answer.reason, "RBAC: allowed")
			may.fromRBAC = may.fromRBAC || byRBAC
			may.fromOthers = may.fromOthers || !byRBAC && !slices.Contains(u.Groups, "system:masters")
		}
	}
	return may, nil
}

func (d *decisions) decide(ctx context.Context, u user, verb string, scope *selector.Selector) (decision, error) {
	spec := question(u, verb, scope)
	key := fmt.Sprint(d.epoch.Load(), " ", verb, " ", scope, " ", string(encode(u)))
	cached, _ := d.recent.Get(key)
	if known, ok := cached.(decision); ok {
		return known, nil
	}
	answers := d.asking.DoChan(key, func() (any, error) {
		answer, err := d.ask(context.WithoutCancel(ctx), spec)
		if err == nil && answer.allowed {
			d.recent.Add(key, answer, allowedFor)
		} else if err == nil {
			d.recent.Add(key, answer, deniedFor)
		}
		return answer, err
	})
	select {
	case result := <-answers:
		answer, _ := result.Val.(decision)
		return answer, result.Err
	case <-ctx.Done():
		return decision{}, ctx.Err()
	}
}

func (d *decisions) ask(ctx context.Context, spec authorizationv1.SubjectAccessReviewSpec) (decision, error) {
	ctx, cancel := context.WithTimeout(ctx, cluster.Timeout)
	defer cancel()
	notReady := d.cluster.Ready(ctx)
	review, err := d.cluster.Typed.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorizationv1.SubjectAccessReview{Spec: spec}, metav1.CreateOptions{})
	if err != nil {
		return decision{}, fmt.Errorf("metarelay-cloud cannot review access: %w", err)
	}
	if !review.Status.Allowed && notReady != nil {
		return decision{}, notReady
	}
	return decision{review.Status.Allowed, review.Status.Reason}, nil
}

// question has the attributes that the apiserver would take from the request itself.
func question(u user, verb string, s *selector.Selector) authorizationv1.SubjectAccessReviewSpec {
	scope := s.Scope()
	attributes := &authorizationv1.ResourceAttributes{
		Verb: verb, Group: scope.Group, Version: scope.Version, Resource: scope.Resource,
		Namespace: scope.Namespace, Name: s.Exact(selector.NameField),
	}
	switch {
	case verb == "get" && scope.Group == "" && scope.Resource == "namespaces":
		attributes.Namespace = attributes.Name
	case verb != "get":
		if scope.Labels != "" {
			attributes.LabelSelector = &authorizationv1.LabelSelectorAttributes{RawSelector: scope.Labels}
		}
		if scope.Fields != "" {
			attributes.FieldSelector = &authorizationv1.FieldSelectorAttributes{RawSelector: scope.Fields}
		}
	}
	spec := authorizationv1.SubjectAccessReviewSpec{
		ResourceAttributes: attributes, User: u.Name, UID: u.UID, Groups: u.Groups, Extra: map[string]authorizationv1.ExtraValue{},
	}
	for key, values := range u.Extra {
		spec.Extra[key] = values
	}
	return spec
}
