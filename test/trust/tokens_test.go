package trust

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"

	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// flood has 200 clients send wrong tokens until the test ends, and counts the answers.
func flood(s *site.Site, edge *relay.Edge, token func(context.Context) string) (answers *atomic.Int64) {
	ctx, stop := context.WithCancel(s.T.Context())
	var clients sync.WaitGroup
	s.T.Cleanup(func() {
		stop()
		clients.Wait()
	})
	answers = new(atomic.Int64)
	for range 200 {
		clients.Go(func() {
			for ctx.Err() == nil {
				edge.API.As(token(ctx)).Get(ctx, s.Path("secrets"))
				answers.Add(1)
			}
		})
	}
	return answers
}

// deletedPod returns the token of a pod that has gone, and that of its sibling, which the node knows.
func deletedPod(s *site.Site, edge *relay.Edge) (dead, sibling string) {
	account, _ := s.Reader("app", "secrets")
	dead, sibling = s.PodToken(account.Name, "dead", edge.Name), s.PodToken(account.Name, "sibling", edge.Name)
	s.Get(edge.API.As(sibling), s.Path("secrets"))
	s.Delete(s.Path("pods/dead"))
	s.AwaitCode(s.Cluster.As(dead), s.Path("secrets"), http.StatusUnauthorized)
	return dead, sibling
}

func TestFloodOfWrongTokensLetsNoDeadTokenIn(t *testing.T) {
	s, edge := newRelay(t)
	dead, _ := deletedPod(s, edge)
	answers := flood(s, edge, func(context.Context) string { return rand.Text() })
	s.Until("the flood to exceed any burst of reviews", func() bool { return answers.Load() > 550 })
	for range 3 {
		s.ExpectStatus(edge.API.As(dead).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	}
}

// The webhook keeps the wrong tokens waiting, so the test needs no clock: whoever is served meanwhile has not waited behind them.
func TestFloodOfWrongTokensHoldsUpNoCaller(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	sibling := s.PodToken(account.Name, "sibling", edge.Name)
	s.Get(edge.API.As(sibling), s.Path("secrets"))
	rotated := s.NextPodToken(account.Name, "sibling")
	var waiting atomic.Int64
	answers := flood(s, edge, func(ctx context.Context) string {
		token := rand.Text()
		hook.Authenticate(token, func() (string, webhook.Decision) {
			waiting.Add(1)
			<-ctx.Done()
			return "", webhook.Deny
		})
		return token
	})
	s.Until("wrong tokens to be under review", func() bool { return waiting.Load() >= 16 })
	s.Get(edge.API.As(sibling), s.Path("secrets"))
	s.ExpectStatus(edge.API.As(sibling).Get(t.Context(), s.Path("pods")), http.StatusForbidden)
	s.Get(edge.API.As(rotated), s.Path("secrets"))
	s.Do(edge.API, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"written"}}`)
	if reviewed := waiting.Load(); answers.Load() > 16 || reviewed > 32 {
		t.Errorf("the callers have waited for wrong tokens, of which %d were reviewed", reviewed)
	}
}

func TestWritesWithWrongTokensTakeOnlyAFewPlacesOnTheLink(t *testing.T) {
	s, edge := newRelay(t)
	var waiting atomic.Int64
	var clients sync.WaitGroup
	ctx, stop := context.WithCancel(t.Context())
	defer clients.Wait()
	defer stop()
	for range 50 {
		token := rand.Text()
		hook.Authenticate(token, func() (string, webhook.Decision) {
			waiting.Add(1)
			<-ctx.Done()
			return "", webhook.Deny
		})
		clients.Go(func() { edge.API.As(token).Do(ctx, http.MethodPost, s.Path("configmaps"), strings.Repeat(" ", 64<<10)) })
	}
	s.Until("one of them to arrive", func() bool { return waiting.Load() > 0 })
	for i := range 10 {
		s.Do(edge.API, http.MethodPost, s.Path("configmaps"), fmt.Sprintf(`{"metadata":{"name":"written-%d"}}`, i))
	}
	if arrived := waiting.Load(); arrived > 2 {
		t.Errorf("%d large writes with wrong tokens have crossed the link at once", arrived)
	}
}

func TestSlowReviewDoesNotBringOnTheOfflineRules(t *testing.T) {
	s, edge := newRelay(t)
	dead, _ := deletedPod(s, edge)
	// The apiserver tries its webhook for a token that it finds invalid.
	hook.Authenticate(dead, func() (string, webhook.Decision) {
		time.Sleep(9 * time.Second)
		return "", webhook.Deny
	})
	s.ExpectStatus(edge.API.As(dead).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
}

func TestWatchFromAnOutageGetsNothingUntilItIsReviewed(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	s.Get(edge.API.As(s.PodToken(account.Name, "sibling", edge.Name)), s.Path("secrets"))
	unseen, witness := s.PodToken(account.Name, "dead", edge.Name), s.Watch(edge.API, s.Path("secrets"))
	s.Cut(edge)
	w := s.Watch(edge.API.As(unseen), s.Path("secrets"))
	s.ExpectEvents(w, "ADDED one")
	s.Delete(s.Path("pods/dead"))
	s.Secret("two")
	answer := make(chan struct{})
	hook.Authenticate(unseen, func() (string, webhook.Decision) {
		<-answer
		return "", webhook.Deny
	})
	s.Mend(edge)
	s.ExpectEvents(witness, "ADDED one", "ADDED two")
	close(answer)
	awaitEnd(s, w)
	s.ExpectEvents(w, "ADDED one")
}

// spellings changes the bits of a signature's last character that stand for nothing.
func spellings(token string) (others []string) {
	const alphabet = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_"
	last := strings.IndexByte(alphabet, token[len(token)-1])
	for unused := 1; unused < 4; unused++ {
		others = append(others, token[:len(token)-1]+string(alphabet[last^unused]))
	}
	return others
}

func TestRefusalHoldsForEverySpellingOfAToken(t *testing.T) {
	s, edge := newRelay(t)
	dead, sibling := deletedPod(s, edge)
	s.Get(s.Cluster.As(spellings(sibling)[0]), s.Path("secrets"))
	s.ExpectStatus(edge.API.As(dead).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	// A refusal for its audience says nothing of a pod.
	forVault := s.Token("app", `"audiences":["vault"],"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":"sibling"}`)
	s.ExpectStatus(edge.API.As(forVault).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	s.Cut(edge)
	for range 2 {
		for _, token := range append(spellings(dead), dead) {
			s.ExpectStatus(edge.API.As(token).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
		}
		s.Get(edge.API.As(spellings(sibling)[0]), s.Path("secrets"))
		s.Crash(edge.Process)
	}
}

func TestUnseenTokenWorksOfflineOnlyForAPodThatIsNotKnownToBeGone(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	s.Get(edge.API.As(account.Token), s.Path("secrets"))
	pods := s.Watch(edge.Plain, "/api/v1/pods?fieldSelector=spec.nodeName%3D"+edge.Name)
	gone, running := s.PodToken(account.Name, "gone", edge.Name), s.PodToken(account.Name, "running", edge.Name)
	// A token has its time of issue in whole seconds. After a restart, only a view from a later one can tell.
	time.Sleep(2 * time.Second)
	s.Delete(s.Path("pods/gone"))
	s.Until("the node to see the pod go", func() bool { return strings.Contains(strings.Join(site.Summary(pods.Changes()), ","), "DELETED gone") })
	s.Cut(edge)
	later := s.PodToken(account.Name, "later", edge.Name)
	for range 2 {
		for _, token := range []string{gone, s.Token(account.Name, "")} {
			s.ExpectStatus(edge.API.As(token).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
		}
		s.Get(edge.API.As(running), s.Path("secrets"))
		s.Get(edge.API.As(later), s.Path("secrets"))
		s.Crash(edge.Process)
	}
}

func TestRevokedOpaqueTokensWatchesEndAndItsUsersOthersStay(t *testing.T) {
	s, edge := newRelay(t)
	revoked, kept, secrets := opaqueToken(s, "user"), opaqueToken(s, "user"), s.Path("secrets")
	ending, staying := s.Watch(edge.API.As(revoked), secrets), s.Watch(edge.API.As(kept), secrets)
	// The node has to find out by itself about a token that it has not seen since it started.
	restarted := s.Edge(s.Cloud(), "restarted")
	s.Get(restarted.API.As(revoked), secrets)
	s.Get(restarted.API.As(kept), secrets)
	s.Crash(restarted.Process)

	hook.Authenticate(revoked, webhook.As("", webhook.Deny))
	awaitEnd(s, ending)
	expectCode(s, edge, revoked, secrets, http.StatusUnauthorized)
	if late, err := restarted.API.As(revoked).Watch(t.Context(), secrets); err == nil {
		awaitEnd(s, late)
	}
	expectCode(s, restarted, revoked, secrets, http.StatusUnauthorized)
	s.Secret("two")
	s.ExpectEvents(staying, "ADDED one", "ADDED two")
}

func TestAuthenticatorThatCannotAnswerRevokesNothing(t *testing.T) {
	s, edge := newRelay(t)
	token := opaqueToken(s, "user")
	w := s.Watch(edge.API.As(token), s.Path("secrets"))
	var failures atomic.Int64
	hook.Authenticate(token, func() (string, webhook.Decision) {
		failures.Add(1)
		return "", webhook.Fail
	})
	s.Until("two reviews to fail", func() bool { return failures.Load() >= 2 })
	s.Secret("two")
	s.ExpectEvents(w, "ADDED one", "ADDED two")
	s.Get(edge.API.As(token), s.Path("secrets"))
}

func TestGraceLimitsATokenWithoutAnExpiry(t *testing.T) {
	s, edge := newRelay(t, "--offline-token-grace=8s")
	caller := edge.API.As(opaqueToken(s, "user"))
	s.Get(caller, s.Path("secrets"))
	s.Get(edge.Plain, "/api/v1/services")
	s.Cut(edge)
	s.Get(caller, s.Path("secrets"))
	s.AwaitCode(caller, s.Path("secrets"), http.StatusUnauthorized)
	s.Crash(edge.Process)
	s.ExpectStatus(caller.Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	s.Get(edge.Plain, "/api/v1/services")
	s.Mend(edge)
	s.Get(caller, s.Path("secrets"))
}

func TestKnownCallerWaitsForNothing(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	tokens := []string{account.Token, s.PodToken(account.Name, "app", edge.Name), opaqueToken(s, "user")}
	for _, token := range tokens {
		s.Get(edge.API.As(token), s.Path("secrets"))
	}
	// Nothing that these ask is answered any more, and still the link is up.
	for _, user := range []string{account.User, s.Namespace + "user"} {
		hook.Authorize(user, func(authorizationv1.SubjectAccessReviewSpec) webhook.Decision {
			<-t.Context().Done()
			return webhook.NoOpinion
		})
	}
	edge.Link.Set(faultlink.Conditions{Delay: time.Hour})
	for _, token := range tokens {
		if answer := s.Get(edge.API.As(token), s.Path("secrets/one")); answer.Header.Get("Warning") != "" {
			t.Errorf("the read has waited until the link was given up: %s", answer.Header.Get("Warning"))
		}
	}
}
