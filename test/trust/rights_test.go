package trust

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

func TestRightToTheEmptyNameIsNoRightToAnyName(t *testing.T) {
	s, edge := newRelay(t)
	account := s.Account("app")
	s.Allow(account.User, true, site.Rule("", "secrets", "get", ""))
	s.Reader("last", "secrets")
	expectCode(s, edge, account.Token, s.Path("secrets/one"), http.StatusForbidden)
	s.Cut(edge)
	s.ExpectStatus(edge.API.As(account.Token).Get(t.Context(), s.Path("secrets/one")), http.StatusForbidden)
}

func TestWebhookThatDeniesOneNamespaceIsNotPassedByAWiderYes(t *testing.T) {
	s, edge := newRelay(t)
	account := s.Account("app")
	s.Allow(account.User, true, site.Rule("", "secrets", "get,watch"))
	hook.Authorize(account.User, func(asked authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
		if asked.ResourceAttributes != nil && asked.ResourceAttributes.Namespace == s.Namespace {
			return webhook.Deny
		}
		return webhook.NoOpinion
	})
	refused := []string{s.Path("secrets/one"), s.Path("secrets?watch=true&timeoutSeconds=1")}
	expectCode(s, edge, account.Token, "/api/v1/namespaces/default/secrets/absent", http.StatusNotFound)
	for _, uri := range refused {
		expectCode(s, edge, account.Token, uri, http.StatusForbidden)
	}
	s.Cut(edge)
	s.Crash(edge.Process)
	for _, uri := range refused {
		s.ExpectStatus(edge.API.As(account.Token).Get(t.Context(), uri), http.StatusForbidden)
	}
}

func TestOldWatchPathIsAuthorizedAsAtTheApiserver(t *testing.T) {
	s, edge := newRelay(t)
	account := s.Account("app")
	s.Allow(account.User, false, site.Rule("", "secrets", "watch", "one"))
	byName := "/secrets?timeoutSeconds=1&fieldSelector=metadata.name%3Done"
	expectCode(s, edge, account.Token, "/api/v1/namespaces/"+s.Namespace+byName+"&watch=true", http.StatusOK)
	expectCode(s, edge, account.Token, "/api/v1/watch/namespaces/"+s.Namespace+byName, http.StatusForbidden)
}

func TestRightEndsWhenAWebhookStartsToDenyWhatRBACAllows(t *testing.T) {
	// In the shared cluster, other tests' changes of RBAC would have every right checked again.
	s := newCluster(t, hook.Flags...)
	account, _ := s.Reader("app", "secrets")
	edge := s.Edge(s.Cloud(), "edge")
	w := s.Watch(edge.API.As(account.Token), s.Path("secrets"))
	// The cloud also checks everything once when it has first read RBAC.
	var checks atomic.Int64
	hook.Authorize(account.User, func(authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
		checks.Add(1)
		return webhook.NoOpinion
	})
	s.Allow("somebody-else", false, site.Rule("", "pods", "get"))
	s.Until("a check after the last change of RBAC", func() bool { return checks.Load() >= 3 })
	hook.Authorize(account.User, webhook.Always(webhook.Deny))
	awaitEnd(s, w)
	expectCode(s, edge, account.Token, s.Path("secrets"), http.StatusForbidden)
}

func TestWebhookThatCannotAnswerRevokesNothing(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge, account, secrets := s.Edge(cloud, "edge"), s.Account("app"), s.Path("secrets")
	hook.Authorize(account.User, func(asked authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
		if asked.ResourceAttributes.Namespace == s.Namespace {
			return webhook.Allow
		}
		return webhook.NoOpinion
	})
	caller := edge.API.As(account.Token)
	w := s.Watch(caller, secrets)
	var failures atomic.Int64
	hook.Authorize(account.User, func(authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
		failures.Add(1)
		return webhook.Fail
	})
	s.Until("two rounds of checks", func() bool { return failures.Load() >= 6 })
	s.Secret("one")
	s.ExpectEvents(w, "ADDED one")
	s.ExpectNames(caller, secrets, "one")
	expectCode(s, edge, account.Token, s.Path("configmaps"), http.StatusInternalServerError)

	// A replica that has never seen the right takes nothing away either.
	s.Crash(cloud.Process)
	s.Until("a check by the new replica", func() bool { return s.Metric(cloud.Admin, "metarelay_cloud_refusals_total", `"unavailable"`) >= 2 })
	s.ExpectNames(caller, secrets, "one")
	hook.Authorize(account.User, webhook.Always(webhook.Allow))
	s.Secret("two")
	s.ExpectEvents(w, "ADDED one", "ADDED two")
	hook.Authorize(account.User, webhook.Always(webhook.NoOpinion))
	awaitEnd(s, w)
}

func TestRBACTakesItsOwnRightBackWhileAWebhookFails(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	// The second time, the replica knows only from the grant who gave the right.
	for _, restarts := range []bool{false, true} {
		account, binding := s.Reader(fmt.Sprint("app-", restarts), "secrets")
		w := s.Watch(edge.API.As(account.Token), s.Path("secrets"))
		hook.Authorize(account.User, webhook.Always(webhook.Fail))
		if restarts {
			cloud.Kill()
		}
		s.Delete(binding)
		if restarts {
			s.Start(cloud.Process)
		}
		awaitEnd(s, w)
		s.AwaitCode(edge.API.As(account.Token), s.Path("secrets"), http.StatusInternalServerError)
	}
}

func TestCallerWhoseAuthorizerFailsHoldsUpNoSharedView(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge, account := s.Edge(cloud, "edge"), s.Account("app")
	hook.Authorize(account.User, webhook.Always(webhook.Allow))
	bystander := s.Watch(edge.API, s.Path("secrets"))
	s.Get(edge.API.As(account.Token), s.Path("secrets"))
	hook.Authorize(account.User, webhook.Always(webhook.Fail))
	s.Crash(cloud.Process)
	s.Secret("one")
	s.ExpectEvents(bystander, "ADDED one")
}

func TestPodThatAnAuthorizerSinglesOutGetsNothingOfItsSiblings(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	hook.Authorize(account.User, func(asked authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
		if slices.Contains(asked.Extra["authentication.kubernetes.io/pod-name"], "banned") {
			return webhook.Deny
		}
		return webhook.NoOpinion
	})
	sibling, banned := s.PodToken(account.Name, "sibling", edge.Name), s.PodToken(account.Name, "banned", edge.Name)
	expectCode(s, edge, sibling, s.Path("secrets"), http.StatusOK)
	expectCode(s, edge, banned, s.Path("secrets"), http.StatusForbidden)
	s.Cut(edge)
	s.ExpectStatus(edge.API.As(banned).Get(t.Context(), s.Path("secrets")), http.StatusForbidden)
	s.Get(edge.API.As(sibling), s.Path("secrets"))
}

func TestRevocationAndNewCallersWorkWhileReadyzFails(t *testing.T) {
	// An apiserver that has been told to stop serves on for this long, and is not ready.
	s := newCluster(t, "--shutdown-delay-duration=10m")
	edge := s.Edge(s.Cloud(), "edge")
	account, binding := s.Reader("app", "secrets")
	w := s.Watch(edge.API.As(account.Token), s.Path("secrets"))
	s.Plane.APIServer.Signal(syscall.SIGTERM)
	s.Until("/readyz to fail", func() bool {
		return strings.Contains(string(s.Cluster.Get(t.Context(), "/readyz").Body), "[-]shutdown")
	})

	s.Delete(binding)
	awaitEnd(s, w)
	expectCode(s, edge, account.Token, s.Path("secrets"), http.StatusForbidden)
	newcomer, _ := s.Reader("newcomer", "configmaps")
	expectCode(s, edge, newcomer.Token, s.Path("configmaps"), http.StatusOK)
	expectCode(s, edge, "wrong", s.Path("configmaps"), http.StatusUnauthorized)
}
