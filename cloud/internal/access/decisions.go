package access

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/metarelay/metarelay/cloud/internal/cluster"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	maxDecisions = 1 << 16
	allowedFor   = 5 * time.Second
	deniedFor    = time.Second
)

// decision is "yes", "no" or, with err, "cannot say".
type decision struct {
	allowed bool
	source  source
	reason  string
	err     error
	// abstained adds to err that the authorizer which failed let the others have their say.
	abstained bool
}

// decisions asks SubjectAccessReviews, each once for all who want it at about the same time.
type decisions struct {
	cluster  *cluster.Cluster
	throttle cluster.Throttle
	recent   *cache.LRUExpireCache
	asking   singleflight.Group
	// epoch is part of each key, so that an answer from before a change is never used after it.
	epoch atomic.Int64
}

func newDecisions(c *cluster.Cluster) *decisions {
	return &decisions{cluster: c, recent: cache.NewLRUExpireCache(maxDecisions)}
}

func (d *decisions) forgetAll() { d.epoch.Add(1) }

// decideAll asks for the verbs together, so that a slow authorizer is waited for once.
func (d *decisions) decideAll(ctx context.Context, u user, verbs []string, scope *selector.Selector) answers {
	pending := map[string]func() decision{}
	for _, verb := range verbs {
		// A get has no selectors, so a right to get says nothing of a scope that has some.
		if verb != "get" || unfiltered(scope) {
			pending[verb] = d.begin(ctx, u, verb, scope)
		}
	}
	all := answers{}
	for verb, await := range pending {
		all[verb] = await()
	}
	return all
}

func (d *decisions) decide(ctx context.Context, u user, verb string, scope *selector.Selector) decision {
	return d.begin(ctx, u, verb, scope)()
}

func (d *decisions) begin(ctx context.Context, u user, verb string, scope *selector.Selector) (await func() decision) {
	key := fmt.Sprint(d.epoch.Load(), " ", verb, " ", scope, " ", string(encode(u)))
	cached, _ := d.recent.Get(key)
	if known, ok := cached.(decision); ok {
		return func() decision { return known }
	}
	results := d.asking.DoChan(key, func() (any, error) {
		answer, lasts := d.ask(context.WithoutCancel(ctx), question(u, verb, scope)), deniedFor
		if answer.allowed {
			lasts = allowedFor
		}
		if answer.err == nil {
			d.recent.Add(key, answer, lasts)
		}
		return answer, nil
	})
	return func() decision {
		select {
		case result := <-results:
			answer, _ := result.Val.(decision)
			return answer
		case <-ctx.Done():
			return decision{err: ctx.Err()}
		}
	}
}

func (d *decisions) ask(ctx context.Context, spec authorizationv1.SubjectAccessReviewSpec) decision {
	limited, cancel := context.WithTimeout(ctx, reviewTimeout)
	defer cancel()
	notReady := d.cluster.Ready(limited)
	review := &authorizationv1.SubjectAccessReview{}
	err := d.throttle.Do(limited, d.cluster.Typed.AuthorizationV1().RESTClient().Post().Resource("subjectaccessreviews").UseProtobufAsDefault().
		Body(&authorizationv1.SubjectAccessReview{Spec: spec}), review)
	if err != nil {
		d.cluster.Probe(ctx)
		return decision{err: fmt.Errorf("metarelay-cloud cannot review access: %w", err)}
	}
	status := review.Status
	switch {
	// The reason only sets how often a right is polled. One that is not recognised is polled more often.
	case status.Allowed && strings.HasPrefix(status.Reason, "RBAC: allowed"):
		return decision{allowed: true, source: byRBAC}
	case status.Allowed:
		return decision{allowed: true, source: byOther}
	case notReady != nil:
		return decision{err: notReady}
	case status.EvaluationError != "":
		return decision{err: fmt.Errorf("%w: %s", errAuthorizerFailed, status.EvaluationError), abstained: !status.Denied}
	}
	return decision{reason: status.Reason}
}

// question has the attributes that the apiserver would take from the request itself.
func question(u user, verb string, s *selector.Selector) authorizationv1.SubjectAccessReviewSpec {
	scope := s.Scope()
	attributes := &authorizationv1.ResourceAttributes{
		Verb: verb, Group: scope.Group, Version: scope.Version, Resource: scope.Resource,
		Namespace: scope.Namespace, Name: s.Exact(selector.NameField),
	}
	if name := attributes.Name; name == "." || name == ".." || strings.ContainsAny(name, "/%") {
		attributes.Name = ""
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
