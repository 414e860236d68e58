package differential

import (
	"crypto/rand"
	"fmt"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// user is a service account if it has a namespace. Otherwise the webhook vouches for its token.
type user struct {
	namespace, name string
	// pods each get a token that is bound to them, besides the user's unbound one.
	pods []string
}

// newUsers returns users that no other round has. Some names are the start of others, or the same in another place.
func newUsers(round int) []user {
	name := func(suffix string) string { return fmt.Sprintf("r%d-%s", round, suffix) }
	return []user{
		{"red", name("app"), []string{name("app-1"), name("app-2")}},
		{"green", name("app"), []string{name("app-1"), name("app-2")}},
		{"red", name("app2"), []string{name("app2-1")}},
		{"blue", name("job"), nil},
		{"", name("app"), nil},
		{"", name("ann@example.com"), nil},
		{"", name("oidc:Zoë, *"), nil},
	}
}

func (u user) username() string {
	if u.namespace == "" {
		return u.name
	}
	return "system:serviceaccount:" + u.namespace + ":" + u.name
}

func (u user) subject() rbacv1.Subject {
	if u.namespace == "" {
		return rbacv1.Subject{Kind: rbacv1.UserKind, Name: u.name}
	}
	return rbacv1.Subject{Kind: rbacv1.ServiceAccountKind, Namespace: u.namespace, Name: u.name}
}

// caller is one token.
type caller struct{ username, pod, token string }

func (c caller) String() string {
	if c.pod == "" {
		return fmt.Sprintf("%q", c.username)
	}
	return fmt.Sprintf("%q in the pod %s", c.username, c.pod)
}

// createCallers makes a user's tokens, which work until the test ends. Its pods are on the given node.
func createCallers(s *site.Site, hook *webhook.Server, node string, u user) []caller {
	if u.namespace == "" {
		token := rand.Text()
		hook.Authenticate(token, webhook.As(u.name, webhook.Allow))
		s.T.Cleanup(func() { hook.Authenticate(token, nil) })
		return []caller{{username: u.name, token: token}}
	}
	within := "/api/v1/namespaces/" + u.namespace
	createForTest(s, within+"/serviceaccounts", fmt.Sprintf(`{"metadata":{"name":%q}}`, u.name))
	issue := func(spec string) string {
		return s.Create(within+"/serviceaccounts/"+u.name+"/token", `{"spec":{%s}}`, spec).Get("status.token").Str
	}
	callers := []caller{{username: u.username(), token: issue("")}}
	for _, pod := range u.pods {
		createForTest(s, within+"/pods", fmt.Sprintf(`{"metadata":{"name":%q},"spec":{"nodeName":%q,"serviceAccountName":%q,
			"terminationGracePeriodSeconds":0,"containers":[{"name":"c","image":"i"}]}}`, pod, node, u.name))
		callers = append(callers, caller{u.username(), pod, issue(fmt.Sprintf(`"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":%q}`, pod))})
	}
	return callers
}
