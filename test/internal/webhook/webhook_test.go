package webhook_test

import (
	"net/http"
	"testing"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

func TestApiserverFollowsEachAnswerAtOnce(t *testing.T) {
	hook, err := webhook.Start(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(hook.Close)
	s := site.New(t, nil, relay.Binaries{}, hook.Flags...)
	account := s.Account("app")
	bound, unbound := s.Path("secrets"), s.Path("configmaps")
	s.Allow(account.User, false, site.Rule("", "secrets", "list"))
	app := s.Cluster.As(account.Token)
	s.Eventually("the right", func() error { return app.Get(t.Context(), bound).Err() })

	for _, c := range []struct {
		decision       webhook.Decision
		bound, unbound int
	}{
		{webhook.Allow, http.StatusOK, http.StatusOK},
		{webhook.Deny, http.StatusForbidden, http.StatusForbidden},
		{webhook.NoOpinion, http.StatusOK, http.StatusForbidden},
		{webhook.Fail, http.StatusOK, http.StatusInternalServerError},
	} {
		hook.Authorize(account.User, webhook.Always(c.decision))
		for uri, want := range map[string]int{bound: c.bound, unbound: c.unbound} {
			if got := app.Get(t.Context(), uri); got.Code != want {
				t.Errorf("decision %d, %s: got %s, want %d", c.decision, uri, got, want)
			}
		}
	}

	hook.Authorize("ann", webhook.Always(webhook.Allow))
	for token, c := range map[string]struct {
		decision webhook.Decision
		want     int
	}{
		"allowed": {webhook.Allow, http.StatusOK},
		"denied":  {webhook.Deny, http.StatusUnauthorized},
		"failing": {webhook.Fail, http.StatusUnauthorized},
	} {
		hook.Authenticate(token, webhook.As("ann", c.decision))
		if got := s.Cluster.As(token).Get(t.Context(), bound); got.Code != c.want {
			t.Errorf("the token %q: got %s, want %d", token, got, c.want)
		}
	}
}
