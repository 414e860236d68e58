package selfreview

import (
	"fmt"
	"maps"
	"slices"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/metarelay/metarelay/edge/internal/offline"
	"github.com/metarelay/metarelay/pkg/selector"
)

func (r Reviewer) rules(namespace string) authorizationv1.SubjectRulesReviewStatus {
	// Several pods of one account, and several versions of one resource, give the same rule.
	unique := map[string]authorizationv1.ResourceRule{}
	add := func(rule authorizationv1.ResourceRule) { unique[rule.String()] = rule }
	for resource := range kinds {
		add(authorizationv1.ResourceRule{Verbs: []string{"create"}, APIGroups: []string{resource.Group}, Resources: []string{resource.Resource}})
	}
	for _, right := range r.Caller.Rights {
		if rule, fits := ruleOf(right, namespace); fits {
			add(rule)
		}
	}
	status := authorizationv1.SubjectRulesReviewStatus{
		NonResourceRules: []authorizationv1.NonResourceRule{{Verbs: []string{"get"}, NonResourceURLs: r.paths()}},
		Incomplete:       true,
		EvaluationError:  fmt.Sprintf("metarelay is offline (%v), and lists only the reads that this node has seen allowed, without those under a selector", r.Outage),
	}
	for _, key := range slices.Sorted(maps.Keys(unique)) {
		status.ResourceRules = append(status.ResourceRules, unique[key])
	}
	return status
}

// ruleOf says whether a right holds in a namespace and can be put as a rule, which has no selectors but for a name.
func ruleOf(right offline.Right, namespace string) (authorizationv1.ResourceRule, bool) {
	scope := right.Scope.Scope()
	rule := authorizationv1.ResourceRule{
		APIGroups: []string{scope.Group}, Resources: []string{scope.Resource},
		Verbs: slices.DeleteFunc(slices.Clone(readVerbs), func(verb string) bool { return !right.Allows(verb, right.Scope) }),
	}
	if name := right.Scope.Exact(selector.NameField); name != "" {
		rule.ResourceNames = []string{name}
	}
	return rule, scope == right.Scope.Unfiltered().Scope() && (scope.Namespace == "" || scope.Namespace == namespace)
}
