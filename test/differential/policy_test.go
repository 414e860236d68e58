package differential

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/metarelay/metarelay/test/internal/webhook"
)

const podNameExtra = "authentication.kubernetes.io/pod-name"

// policy is who may read what in one round.
type policy struct {
	bindings []binding
	// webhookRules come before RBAC, and the first that matches decides.
	webhookRules []webhookRule
}

func (p policy) String() string {
	var text strings.Builder
	for _, rule := range p.webhookRules {
		fmt.Fprintln(&text, rule)
	}
	for _, b := range p.bindings {
		fmt.Fprintln(&text, b)
	}
	return text.String()
}

func (p policy) decide(review authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
	for _, rule := range p.webhookRules {
		if rule.matches(review) {
			return rule.decision
		}
	}
	return webhook.NoOpinion
}

// binding is an RBAC binding with a role of its own. Without a namespace, it is a ClusterRoleBinding.
type binding struct {
	subject   rbacv1.Subject
	namespace string
	roleKind  string
	rules     []rbacv1.PolicyRule
}

func (b binding) String() string {
	where := "everywhere"
	if b.namespace != "" {
		where = "in " + b.namespace
	}
	text := fmt.Sprintf("RBAC gives %s %q a %s %s:", b.subject.Kind, strings.TrimPrefix(b.subject.Namespace+":"+b.subject.Name, ":"), b.roleKind, where)
	for _, rule := range b.rules {
		text += fmt.Sprintf(" {verbs %q groups %q resources %q names %q}", rule.Verbs, rule.APIGroups, rule.Resources, rule.ResourceNames)
	}
	return text
}

// webhookRule decides some of one user's reads. An empty list matches anything.
type webhookRule struct {
	decision                       webhook.Decision
	username                       string
	pods, verbs, namespaces, names []string
}

func (r webhookRule) String() string {
	does := "denies"
	if r.decision == webhook.Allow {
		does = "allows"
	}
	return fmt.Sprintf("The webhook %s %q: {pods %q verbs %q namespaces %q names %q}", does, r.username, r.pods, r.verbs, r.namespaces, r.names)
}

func (r webhookRule) matches(review authorizationv1.SubjectAccessReviewSpec) bool {
	asked := review.ResourceAttributes
	if asked == nil || review.User != r.username {
		return false
	}
	among := func(values []string, value string) bool { return len(values) == 0 || slices.Contains(values, value) }
	pod := strings.Join(review.Extra[podNameExtra], ",")
	return among(r.pods, pod) && among(r.verbs, asked.Verb) && among(r.namespaces, asked.Namespace) && among(r.names, asked.Name)
}

// randomPolicy tells one account's pods apart only if byPod is set.
func randomPolicy(random *rand.Rand, users []user, resources []resource, byPod bool) policy {
	var p policy
	for i, u := range users {
		switch {
		case byPod && i == 0:
			p.addExcludedPod(random, u)
		case chance(random, 30):
			p.addException(random, u, resources)
		default:
			p.addRandomRules(random, u, resources, byPod)
		}
	}
	return p
}

func (p *policy) addRandomRules(random *rand.Rand, u user, resources []resource, byPod bool) {
	for range 2 + random.IntN(2) {
		p.bindings = append(p.bindings, randomBinding(random, randomSubject(random, u), resources))
	}
	for range 1 + random.IntN(3) {
		p.webhookRules = append(p.webhookRules, randomWebhookRule(random, u, resources, byPod))
	}
}

// addExcludedPod lets an account read everything, except from one of its pods.
func (p *policy) addExcludedPod(random *rand.Rand, u user) {
	everything := rbacv1.PolicyRule{Verbs: []string{"*"}, APIGroups: []string{"*"}, Resources: []string{"*"}}
	p.bindings = append(p.bindings, binding{subject: u.subject(), roleKind: "ClusterRole", rules: []rbacv1.PolicyRule{everything}})
	p.webhookRules = append(p.webhookRules, webhookRule{decision: webhook.Deny, username: u.username(), pods: []string{oneOf(random, u.pods...)}})
}

// addException gives a user a right that looks wider than it is, and no list or watch that would make up for it.
// Rules that are drawn one by one seldom come together like that.
func (p *policy) addException(random *rand.Rand, u user, resources []resource) {
	wide := rbacv1.PolicyRule{Verbs: []string{get}, APIGroups: []string{"*"}, Resources: []string{"*"}}
	denial := webhookRule{decision: webhook.Deny, username: u.username()}
	switch random.IntN(3) {
	case 0:
		// The empty name matches a review without a name, which no real get is.
		wide.ResourceNames = []string{"", "a"}
	case 1:
		denial.namespaces = someOf(random, 2, namespaces...)
		p.webhookRules = append(p.webhookRules, denial)
	default:
		denial.names = someOf(random, 2, oneOf(random, resources...).names...)
		p.webhookRules = append(p.webhookRules, denial)
	}
	p.bindings = append(p.bindings, binding{subject: u.subject(), roleKind: "ClusterRole", rules: []rbacv1.PolicyRule{wide}})
}

// randomSubject names a user in one of the ways that RBAC has.
func randomSubject(random *rand.Rand, u user) rbacv1.Subject {
	switch {
	case chance(random, 3):
		return rbacv1.Subject{Kind: rbacv1.GroupKind, Name: oneOf(random, "system:authenticated", "system:serviceaccounts")}
	case u.namespace != "" && chance(random, 20):
		return rbacv1.Subject{Kind: rbacv1.GroupKind, Name: "system:serviceaccounts:" + u.namespace}
	case chance(random, 30):
		return rbacv1.Subject{Kind: rbacv1.UserKind, Name: u.username()}
	}
	return u.subject()
}

func randomBinding(random *rand.Rand, subject rbacv1.Subject, resources []resource) binding {
	b := binding{subject: subject, roleKind: "ClusterRole"}
	if chance(random, 50) {
		b.namespace = oneOf(random, namespaces...)
		b.roleKind = oneOf(random, "Role", "ClusterRole")
	}
	for range 1 + random.IntN(2) {
		b.rules = append(b.rules, randomRule(random, oneOf(random, resources...)))
	}
	return b
}

func randomRule(random *rand.Rand, r resource) rbacv1.PolicyRule {
	rule := rbacv1.PolicyRule{
		Verbs:     oneOf(random, []string{"*"}, []string{get, list, watch}, []string{get}, []string{get}, []string{get}, []string{list}, []string{watch}, []string{list, watch}),
		APIGroups: []string{oneOf(random, r.group, r.group, "*", "*", "*")},
		Resources: []string{oneOf(random, r.plural, "*")},
	}
	if chance(random, 10) {
		rule.Resources = []string{oneOf(random, "*/status", r.plural+"/*")}
	}
	if chance(random, 35) {
		rule.ResourceNames = someOf(random, 2, slices.Concat(r.names, []string{"", "", "*", "absent"})...)
	}
	return rule
}

func randomWebhookRule(random *rand.Rand, u user, resources []resource, byPod bool) webhookRule {
	rule := webhookRule{decision: oneOf(random, webhook.Deny, webhook.Deny, webhook.Allow), username: u.username()}
	// The empty string stands for a token without a pod, and a request without a namespace or a name.
	if byPod && len(u.pods) > 0 && chance(random, 60) {
		rule.pods = []string{oneOf(random, slices.Concat(u.pods, []string{""})...)}
	}
	if chance(random, 40) {
		rule.verbs = someOf(random, 2, get, list, watch)
	}
	if chance(random, 70) {
		rule.namespaces = someOf(random, 2, slices.Concat(namespaces, []string{""})...)
	}
	if chance(random, 35) {
		rule.names = someOf(random, 2, slices.Concat(oneOf(random, resources...).names, []string{""})...)
	}
	return rule
}
