//go:build core

package core

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	keysPath       = "/openid/v1/jwks"
	issuerBindings = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings"
)

var issuerPaths = []string{keysPath, keysPath + "/", "/.well-known/openid-configuration", "/.well-known/openid-configuration/"}

// newIssuerCluster has the users ann and bob, whose tokens are their names. The administrator's comes from a file too, so theirs are added to it.
func newIssuerCluster(t *testing.T, apiserverFlags ...string) *site.Site {
	t.Parallel()
	s := site.New(t, nil, binaries, apiserverFlags...)
	tokens := filepath.Join(s.Plane.Dir, "tokens.csv")
	known, err := os.ReadFile(tokens)
	s.Must(err)
	s.Must(os.WriteFile(tokens, append(known, "ann,ann,1\nbob,bob,2\n"...), 0o600))
	s.Crash(s.Plane.APIServer)
	return s
}

func bindIssuerRole(s *site.Site, name, kind, subject string) {
	s.Create(issuerBindings, `{"metadata":{"name":%q},"roleRef":{"kind":"ClusterRole","name":"system:service-account-issuer-discovery"},
		"subjects":[{"kind":%q,"name":%q}]}`, name, kind, subject)
}

// issuerAnswers has the apiserver's, by token and path.
func issuerAnswers(s *site.Site, tokens ...string) map[[2]string]api.Answer {
	answers := map[[2]string]api.Answer{}
	for _, token := range tokens {
		for _, path := range issuerPaths {
			answers[[2]string{token, path}] = s.Cluster.As(token).Get(s.T.Context(), path)
		}
	}
	return answers
}

func issuerDifference(s *site.Site, edge *relay.Edge, answers map[[2]string]api.Answer) error {
	for asked, want := range answers {
		got := edge.API.As(asked[0]).Get(s.T.Context(), asked[1])
		same := got.Code == want.Code || asked[0] == "" && !want.OK() && got.Code == http.StatusUnauthorized
		if want.OK() {
			same = same && bytes.Equal(got.Body, want.Body) && got.Header.Get("Warning") != "" &&
				got.Header.Get("Content-Type") == want.Header.Get("Content-Type") && got.Header.Get("Cache-Control") == want.Header.Get("Cache-Control")
		}
		if !same {
			return fmt.Errorf("%.12q at %s:\n got %s %v\nwant %s %v", asked[0], asked[1], got, got.Header, want, want.Header)
		}
	}
	return nil
}

func TestIssuerDocumentsAreServedOfflineToThoseWhoMayReadThem(t *testing.T) {
	s := newIssuerCluster(t)
	bindIssuerRole(s, "ann", "User", "ann")
	s.AwaitCode(s.Cluster.As("ann"), keysPath, http.StatusOK)
	apiserver, upstream := s.ClusterBehindLink()
	edge := s.Edge(s.CloudAs(s.Kubeconfig("cloud", apiserver)), "edge")
	account := s.Account("app")
	pod, unseen := s.PodToken(account.Name, "p", edge.Name), s.NextPodToken(account.Name, "p")
	// Only ann has read the documents before the outage.
	for _, token := range []string{account.Token, pod, "bob"} {
		s.Get(edge.API.As(token), "/version")
	}
	for _, path := range issuerPaths {
		if online := s.Get(edge.API.As("ann"), path); online.Header.Get("Audit-Id") == "" {
			t.Errorf("online, the apiserver has not answered: %v", online.Header)
		}
	}
	want := issuerAnswers(s, account.Token, pod, unseen, "ann", "bob", "wrong", "")
	if !want[[2]string{pod, keysPath}].OK() || want[[2]string{"bob", keysPath}].OK() {
		t.Fatal("the cluster does not have the usual rights")
	}

	// The cloud does not know of the outage until the read is on its way.
	upstream.Cut()
	s.Get(edge.API.As(pod), keysPath)
	s.Must(issuerDifference(s, edge, want))
	s.Cut(edge)
	s.Crash(edge.Process)
	s.Must(issuerDifference(s, edge, want))
	for _, accept := range []string{"application/json", "application/jwk-set+json", "text/html", "*/*"} {
		for _, path := range issuerPaths {
			got, want := edge.API.As(pod).With("Accept", accept).Get(t.Context(), path), s.Cluster.As(pod).With("Accept", accept).Get(t.Context(), path)
			if got.Code != want.Code {
				t.Errorf("%s as %s: got %s, want %s", path, accept, got, want)
			}
		}
	}
}

func TestIssuerDocumentsFollowTheClustersRights(t *testing.T) {
	s := newIssuerCluster(t)
	bindIssuerRole(s, "anonymous", "Group", "system:unauthenticated")
	bindIssuerRole(s, "ann", "User", "ann")
	s.AwaitCode(s.Cluster.As("ann"), keysPath, http.StatusOK)
	edge := s.Edge(s.Cloud(), "edge")
	account := s.Account("app")
	s.Get(edge.API.As(account.Token), keysPath)
	s.Get(edge.API.As(account.Token), "/version")
	s.Get(edge.API.As("ann"), keysPath)
	s.Cut(edge)
	s.Get(edge.API.As(""), keysPath)
	s.Must(issuerDifference(s, edge, issuerAnswers(s, account.Token, "")))

	s.Mend(edge)
	for _, binding := range []string{"system:service-account-issuer-discovery", "anonymous", "ann"} {
		s.Delete(issuerBindings + "/" + binding)
	}
	s.AwaitCode(edge.API.As("ann"), keysPath, http.StatusForbidden)
	want := issuerAnswers(s, account.Token, "ann", "")
	// Only ann has asked again. The cloud has to find out about the others.
	s.Eventually("the rights to end", func() error {
		s.Mend(edge)
		s.Get(edge.API, "/version")
		s.Cut(edge)
		return issuerDifference(s, edge, want)
	})
}

func TestIssuerDocumentsAreNotForAnonymousCallersWhomTheApiserverTurnsAway(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries, "--anonymous-auth=false")
	bindIssuerRole(s, "anonymous", "Group", "system:unauthenticated")
	edge := s.Edge(s.Cloud(), "edge")
	account := s.Account("app")
	s.Get(edge.API.As(account.Token), "/version")
	s.Cut(edge)
	s.Must(issuerDifference(s, edge, issuerAnswers(s, account.Token, "")))
}
