package site

import (
	"fmt"

	"github.com/metarelay/metarelay/test/internal/api"
)

const (
	// ReadAll are the verbs of a Rule that allows every read.
	ReadAll = "get,list,watch"
	// SecretValue is "top-secret-value", as a Secret has it.
	SecretValue = "dG9wLXNlY3JldC12YWx1ZQ=="
)

// Secret creates a Secret in the test's namespace.
func (s *Site) Secret(name string) {
	s.T.Helper()
	s.Create(s.Path("secrets"), `{"metadata":{"name":%q,"labels":{"l":"v"}},"data":{"key":%q}}`, name, SecretValue)
}

// Reader makes an account that may read a core resource in the test's namespace, and returns its binding too.
func (s *Site) Reader(name, resource string) (Account, string) {
	s.T.Helper()
	account := s.Account(name)
	binding := s.Allow(account.User, false, Rule("", resource, ReadAll))
	s.Eventually("the right", func() error { return s.Cluster.As(account.Token).Get(s.T.Context(), s.Path(resource)).Err() })
	return account, binding
}

// PodToken makes a pod on a node, and a token that is bound to it.
func (s *Site) PodToken(account, pod, node string) string {
	s.T.Helper()
	s.Create(s.Path("pods"), `{"metadata":{"name":%q},"spec":{"nodeName":%q,"serviceAccountName":%q,"containers":[{"name":"c","image":"i"}]}}`, pod, node, account)
	return s.NextPodToken(account, pod)
}

// NextPodToken makes another token for a pod, as the kubelet does when it rotates one.
func (s *Site) NextPodToken(account, pod string) string {
	s.T.Helper()
	return s.Token(account, fmt.Sprintf(`"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":%q}`, pod))
}

// AwaitCode waits until a GET is answered with a code.
func (s *Site) AwaitCode(c api.Client, uri string, code int) {
	s.T.Helper()
	s.Eventually(fmt.Sprint(code, " for ", uri), func() error {
		answer := c.Get(s.T.Context(), uri)
		return Expect(answer.Code == code, "got %s", answer)
	})
}
