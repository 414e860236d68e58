package selfreview

import (
	"fmt"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// The reasons, which follow that of the outage.
const (
	byRules    = "its offline rules allow this"
	noRight    = "it does not know of such a right"
	onlyReads  = "it allows no writes, only get, list and watch"
	notServed  = "it does not serve this offline"
	someOfThem = "it allows this only if the object matches a selector that the user has listed with"
)

var readVerbs = []string{"get", "list", "watch"}

func (r Reviewer) access(spec authorizationv1.SelfSubjectAccessReviewSpec) authorizationv1.SubjectAccessReviewStatus {
	var reason string
	if spec.ResourceAttributes != nil {
		reason = r.judgeResource(spec.ResourceAttributes)
	} else {
		reason = r.judgePath(spec.NonResourceAttributes)
	}
	return authorizationv1.SubjectAccessReviewStatus{Allowed: reason == byRules, Reason: fmt.Sprintf("metarelay is offline (%v), and %s", r.Outage, reason)}
}

func (r Reviewer) paths() []string { return slices.Concat(r.Paths, r.Caller.IssuerPaths) }

func (r Reviewer) judgePath(asked *authorizationv1.NonResourceAttributes) (reason string) {
	matches := func(pattern string) bool {
		prefix, open := strings.CutSuffix(pattern, "*")
		return pattern == asked.Path || open && strings.HasPrefix(asked.Path, prefix)
	}
	switch {
	case asked.Verb != "get":
		return onlyReads
	case slices.ContainsFunc(r.paths(), matches):
		return byRules
	}
	return noRight
}

func (r Reviewer) judgeResource(asked *authorizationv1.ResourceAttributes) (reason string) {
	resource := schema.GroupResource{Group: asked.Group, Resource: asked.Resource}
	_, isReview := kinds[resource.WithVersion("v1")]
	switch {
	case isReview && asked.Verb == "create" && asked.Subresource == "":
		return byRules
	case !slices.Contains(readVerbs, asked.Verb):
		return onlyReads
	case asked.Subresource != "":
		return notServed
	}
	scope := scopeOf(asked)
	// kubectl names its namespace whatever the resource.
	if r.ClusterScoped(resource) {
		scope.Namespace = ""
	}
	reason = noRight
	for _, right := range r.Caller.Rights {
		held := right.Scope.GVR()
		if held.GroupResource() != resource || !slices.Contains([]string{"", "*", held.Version}, asked.Version) {
			continue
		}
		scope.Version = held.Version
		read, err := selector.Parse(scope)
		switch {
		case err != nil:
		case right.Allows(asked.Verb, read):
			return byRules
		case asked.Verb == "get" && right.MayShow(read):
			reason = someOfThem
		}
	}
	return reason
}

// scopeOf leaves out the version. Like the apiserver it drops a selector that it cannot read, which only widens the question.
func scopeOf(asked *authorizationv1.ResourceAttributes) protocol.Scope {
	scope := protocol.Scope{Group: asked.Group, Resource: asked.Resource, Namespace: asked.Namespace}
	var terms []fields.Selector
	if asked.Name != "" {
		terms = append(terms, fields.OneTermEqualSelector(selector.NameField, asked.Name))
	}
	if asked.Verb != "get" {
		scope.Labels = labelsOf(asked.LabelSelector)
		terms = append(terms, fieldsOf(asked.FieldSelector)...)
	}
	scope.Fields = fields.AndSelectors(terms...).String()
	return scope
}

func labelsOf(asked *authorizationv1.LabelSelectorAttributes) string {
	if asked == nil {
		return ""
	}
	parsed, err := labels.Parse(asked.RawSelector)
	if asked.RawSelector == "" {
		parsed, err = metav1.LabelSelectorAsSelector(&metav1.LabelSelector{MatchExpressions: asked.Requirements})
	}
	if err != nil {
		return ""
	}
	return parsed.String()
}

func fieldsOf(asked *authorizationv1.FieldSelectorAttributes) (terms []fields.Selector) {
	if asked == nil {
		return nil
	}
	if parsed, err := fields.ParseSelector(asked.RawSelector); err == nil && !parsed.Empty() {
		terms = append(terms, parsed)
	}
	for _, r := range asked.Requirements {
		switch {
		case len(r.Values) != 1:
		case r.Operator == metav1.FieldSelectorOpIn:
			terms = append(terms, fields.OneTermEqualSelector(r.Key, r.Values[0]))
		case r.Operator == metav1.FieldSelectorOpNotIn:
			terms = append(terms, fields.OneTermNotEqualSelector(r.Key, r.Values[0]))
		}
	}
	return terms
}
