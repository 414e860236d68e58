// Package webhook is an authorizer and a token authenticator for a real kube-apiserver, whose answers a test chooses.
package webhook

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Decision is the webhook's answer to one question.
type Decision int

// Fail is answered as HTTP 502.
const (
	NoOpinion Decision = iota
	Allow
	Deny
	Fail
)

// Authorizer decides one user's requests. It may take its time.
type Authorizer func(authorizationv1.SubjectAccessReviewSpec) Decision

// Authenticator decides about one token, and names its user if it allows it. It may take its time.
type Authenticator func() (user string, decision Decision)

// Server is a running webhook.
type Server struct {
	// Flags make a kube-apiserver ask it before RBAC, and remember none of its answers.
	Flags  []string
	server *httptest.Server

	mu             sync.Mutex
	authorizers    map[string]Authorizer
	authenticators map[string]Authenticator
}

// Start starts a webhook on loopback that has no opinion of anybody. It keeps its files in dir.
func Start(dir string) (*Server, error) {
	s := &Server{authorizers: map[string]Authorizer{}, authenticators: map[string]Authenticator{}}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /authorize", s.authorize)
	mux.HandleFunc("POST /authenticate", s.authenticate)
	s.server = httptest.NewTLSServer(mux)
	authorize, authenticate := filepath.Join(dir, "authorize.kubeconfig"), filepath.Join(dir, "authenticate.kubeconfig")
	order := filepath.Join(dir, "authorizers.yaml")
	s.Flags = []string{
		"--authorization-config=" + order,
		"--authentication-token-webhook-config-file=" + authenticate, "--authentication-token-webhook-version=v1", "--authentication-token-webhook-cache-ttl=0",
	}
	return s, errors.Join(
		api.New(s.server.URL+"/authorize", "").WriteKubeconfig(authorize, ""),
		api.New(s.server.URL+"/authenticate", "").WriteKubeconfig(authenticate, ""),
		os.WriteFile(order, fmt.Appendf(nil, authorizers, authorize), 0o600))
}

const authorizers = `apiVersion: apiserver.config.k8s.io/v1
kind: AuthorizationConfiguration
authorizers:
  - {type: Node, name: node}
  - type: Webhook
    name: test
    webhook:
      timeout: 30s
      authorizedTTL: 1ns
      unauthorizedTTL: 1ns
      failurePolicy: NoOpinion
      subjectAccessReviewVersion: v1
      matchConditionSubjectAccessReviewVersion: v1
      connectionInfo: {type: KubeConfigFile, kubeConfigFile: %q}
  - {type: RBAC, name: rbac}
`

// Close stops the webhook.
func (s *Server) Close() {
	s.server.CloseClientConnections()
	s.server.Close()
}

// Authorize sets who decides a user's requests from now on.
func (s *Server) Authorize(user string, decide Authorizer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.authorizers[user] = decide
}

// Authenticate sets who decides about a token from now on.
func (s *Server) Authenticate(token string, decide Authenticator) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.authenticators[token] = decide
}

// Always is an authorizer with one answer.
func Always(decision Decision) Authorizer {
	return func(authorizationv1.SubjectAccessReviewSpec) Decision { return decision }
}

// As is an authenticator with one answer.
func As(user string, decision Decision) Authenticator {
	return func() (string, Decision) { return user, decision }
}

func (s *Server) authorize(w http.ResponseWriter, r *http.Request) {
	var review authorizationv1.SubjectAccessReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.mu.Lock()
	decide := s.authorizers[review.Spec.User]
	s.mu.Unlock()
	decision := NoOpinion
	if decide != nil {
		decision = decide(review.Spec)
	}
	review.Status = authorizationv1.SubjectAccessReviewStatus{Allowed: decision == Allow, Denied: decision == Deny}
	answer(w, decision, &review)
}

func (s *Server) authenticate(w http.ResponseWriter, r *http.Request) {
	var review authenticationv1.TokenReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	s.mu.Lock()
	decide := s.authenticators[review.Spec.Token]
	s.mu.Unlock()
	decision := NoOpinion
	if decide != nil {
		review.Status.User.Username, decision = decide()
	}
	review.Status.Authenticated = decision == Allow
	answer(w, decision, &review)
}

func answer[Review *authorizationv1.SubjectAccessReview | *authenticationv1.TokenReview](w http.ResponseWriter, decision Decision, review Review) {
	if decision == Fail {
		http.Error(w, "bad gateway", http.StatusBadGateway)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review) // the apiserver has given up
}
