// Package trust tests who gets what from the real programs, against an apiserver with a webhook before RBAC.
// Most of its time goes into waiting for something to end, so it runs beside the other end-to-end tests.
package trust

import (
	"context"
	"crypto/rand"
	"log"
	"net/http"
	"os"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/controlplane"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

var (
	sharedPlane *controlplane.Plane
	hook        *webhook.Server
	binaries    relay.Binaries
)

func TestMain(m *testing.M) {
	code, err := run(m)
	if err != nil {
		log.Fatal("The tests of trust cannot run: ", err)
	}
	os.Exit(code)
}

func run(m *testing.M) (int, error) {
	dir, err := os.MkdirTemp("", "metarelay-trust-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(dir)
	if binaries, err = relay.Build(context.Background(), dir); err != nil {
		return 0, err
	}
	if hook, err = webhook.Start(dir); err != nil {
		return 0, err
	}
	defer hook.Close()
	if sharedPlane, err = controlplane.Start(context.Background(), dir, log.Printf, hook.Flags...); err != nil {
		return 0, err
	}
	defer sharedPlane.Stop()
	return m.Run(), nil
}

// newSite gives a test a namespace in the shared cluster.
func newSite(t *testing.T) *site.Site {
	t.Parallel()
	return site.New(t, sharedPlane, binaries)
}

// newCluster gives a test a cluster that it may disturb.
func newCluster(t *testing.T, apiserverFlags ...string) *site.Site {
	t.Parallel()
	return site.New(t, nil, binaries, apiserverFlags...)
}

// newRelay has a node that holds the Secret "one" for an administrator.
func newRelay(t *testing.T, edgeFlags ...string) (*site.Site, *relay.Edge) {
	s := newSite(t)
	edge := s.Edge(s.Cloud(), "edge", edgeFlags...)
	s.Secret("one")
	s.Get(edge.API, s.Path("secrets"))
	return s, edge
}

// opaqueToken returns a token that the webhook takes for a user who may read the test's Secrets.
func opaqueToken(s *site.Site, user string) string {
	token := rand.Text()
	hook.Authenticate(token, webhook.As(s.Namespace+user, webhook.Allow))
	s.Allow(s.Namespace+user, false, site.Rule("", "secrets", site.ReadAll))
	s.AwaitCode(s.Cluster.As(token), s.Path("secrets"), http.StatusOK)
	return token
}

// expectCode checks that the apiserver and the node both answer a caller with a code.
func expectCode(s *site.Site, edge *relay.Edge, token, uri string, code int) {
	s.T.Helper()
	s.AwaitCode(s.Cluster.As(token), uri, code)
	if answer := edge.API.As(token).Get(s.T.Context(), uri); answer.Code != code {
		s.T.Fatalf("%s: got %s, and the apiserver says %d", uri, answer, code)
	}
}

// awaitEnd logs how long a watch took to end. site.Patience is the 60 s that are promised.
func awaitEnd(s *site.Site, w *api.Watch) {
	s.T.Helper()
	began := time.Now()
	s.Until("the watch to end", w.Ended)
	s.T.Logf("The watch ended after %.1f s", time.Since(began).Seconds())
}
