package differential

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// installPolicy puts a policy in force until the test ends.
func installPolicy(s *site.Site, hook *webhook.Server, p policy) {
	for _, rule := range p.webhookRules {
		hook.Authorize(rule.username, p.decide)
	}
	for _, b := range p.bindings {
		createBinding(s, b)
	}
	awaitAuthorizer(s)
}

// awaitAuthorizer waits until the apiserver's authorizer has seen every change of RBAC so far, deletions included.
// It sees each of the four kinds in order, so it is enough that one more of each has taken effect.
func awaitAuthorizer(s *site.Site) {
	rules := []rbacv1.PolicyRule{{Verbs: []string{get}, APIGroups: []string{""}, Resources: []string{"pods"}}}
	for _, marker := range []binding{{roleKind: "ClusterRole", rules: rules}, {roleKind: "Role", namespace: s.Namespace, rules: rules}} {
		marker.subject = rbacv1.Subject{Kind: rbacv1.UserKind, Name: rand.Text()}
		createBinding(s, marker)
		s.Until("the authorizer to see the policy", func() bool {
			return s.Create("/apis/authorization.k8s.io/v1/subjectaccessreviews",
				`{"spec":{"user":%q,"resourceAttributes":{"verb":"get","resource":"pods","namespace":%q}}}`, marker.subject.Name, s.Namespace).Get("status.allowed").Bool()
		})
	}
}

func createBinding(s *site.Site, b binding) {
	const root = "/apis/rbac.authorization.k8s.io/v1"
	roles, bindings := root+"/clusterroles", root+"/clusterrolebindings"
	if b.namespace != "" {
		bindings = root + "/namespaces/" + b.namespace + "/rolebindings"
	}
	if b.roleKind == "Role" {
		roles = root + "/namespaces/" + b.namespace + "/roles"
	}
	// The cluster-wide kinds have the same fields as the namespaced ones.
	meta := metav1.ObjectMeta{Name: rand.Text()}
	role, err := json.Marshal(rbacv1.Role{ObjectMeta: meta, Rules: b.rules})
	s.Must(err)
	createForTest(s, roles, string(role))
	roleBinding, err := json.Marshal(rbacv1.RoleBinding{ObjectMeta: meta, Subjects: []rbacv1.Subject{b.subject}, RoleRef: rbacv1.RoleRef{Kind: b.roleKind, Name: meta.Name}})
	s.Must(err)
	createForTest(s, bindings, string(roleBinding))
}

// createForTest creates an object, and deletes it when the test ends.
func createForTest(s *site.Site, collection, object string) {
	name := s.Do(s.Cluster, http.MethodPost, collection, object).Get("metadata.name").Str
	s.T.Cleanup(func() {
		// The test's context has ended by now.
		s.Must(s.Cluster.Do(context.Background(), http.MethodDelete, collection+"/"+name, "").Err())
	})
}
