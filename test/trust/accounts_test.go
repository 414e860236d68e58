package trust

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/go-jose/go-jose/v4"
	"k8s.io/client-go/util/keyutil"

	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/webhook"
)

// legacyToken makes a token Secret, or gives it a new token.
func legacyToken(s *site.Site, account, secret string) string {
	uid := s.Get(s.Cluster, s.Path("serviceaccounts/"+account)).Get("metadata.uid").Str
	key, err := keyutil.PrivateKeyFromFile(filepath.Join(s.Plane.Dir, "sa.key"))
	s.Must(err)
	model, err := jose.ParseSignedCompact(s.Token(account, ""), []jose.SignatureAlgorithm{jose.ES256})
	s.Must(err)
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: jose.JSONWebKey{Key: key, KeyID: model.Signatures[0].Header.KeyID}}, nil)
	s.Must(err)
	signed, err := signer.Sign(fmt.Appendf(nil, `{"iss":"kubernetes/serviceaccount","sub":"system:serviceaccount:%s:%s","kubernetes.io/serviceaccount/namespace":%[1]q,`+
		`"kubernetes.io/serviceaccount/service-account.name":%[2]q,"kubernetes.io/serviceaccount/service-account.uid":%q,"kubernetes.io/serviceaccount/secret.name":%q}`,
		s.Namespace, account, uid, secret))
	s.Must(err)
	token, err := signed.CompactSerialize()
	s.Must(err)
	s.Cluster.Do(s.T.Context(), http.MethodDelete, s.Path("secrets/"+secret), "")
	s.Create(s.Path("secrets"), `{"metadata":{"name":%q,"annotations":{"kubernetes.io/service-account.name":%q}},"type":"kubernetes.io/service-account-token","data":{"token":%q}}`,
		secret, account, base64.StdEncoding.EncodeToString([]byte(token)))
	s.AwaitCode(s.Cluster.As(token), s.Path("secrets"), http.StatusOK)
	return token
}

func TestReplacedSecretTokenEndsThoughAnotherAuthenticatorFails(t *testing.T) {
	s, edge := newRelay(t)
	s.Reader("app", "secrets")
	old := legacyToken(s, "app", "token")
	w := s.Watch(edge.API.As(old), s.Path("secrets"))
	hook.Authenticate(old, webhook.As("", webhook.Fail))
	successor := legacyToken(s, "app", "token")
	awaitEnd(s, w)
	expectCode(s, edge, old, s.Path("secrets"), http.StatusUnauthorized)
	s.Get(edge.API.As(successor), s.Path("secrets"))
}

func TestKnownTokenOfAPodThatWasSeenToGoBorrowsNothingOffline(t *testing.T) {
	s, edge := newRelay(t)
	account, _ := s.Reader("app", "secrets")
	dead, sibling := s.PodToken(account.Name, "dead", edge.Name), s.PodToken(account.Name, "sibling", edge.Name)
	s.Get(edge.API.As(sibling), s.Path("secrets"))
	// With no right, and not used since a restart, the token is followed by nobody.
	s.Get(edge.API.As(dead), "/version")
	s.Crash(edge.Process)
	s.AwaitOnline(edge)
	pods := s.Watch(edge.Plain, "/api/v1/pods?fieldSelector=spec.nodeName%3D"+edge.Name)
	s.Delete(s.Path("pods/dead"))
	s.Until("the node to see the pod go", func() bool { return slices.Contains(site.Summary(pods.Changes()), "DELETED dead") })
	s.Cut(edge)
	s.ExpectStatus(edge.API.As(dead).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
}

func TestWithdrawnSigningKeyEndsItsTokensAndARestartEndsNoOther(t *testing.T) {
	s := newCluster(t)
	edge, secrets := s.Edge(s.Cloud(), "edge"), s.Path("secrets")
	account, _ := s.Reader("app", "secrets")
	watching, reading, idle := s.PodToken(account.Name, "a", edge.Name), s.PodToken(account.Name, "b", edge.Name), s.PodToken(account.Name, "c", edge.Name)
	s.Get(edge.API, "/version")
	ending, staying := s.Watch(edge.API.As(watching), secrets), s.Watch(edge.API, secrets)
	s.Get(edge.API.As(reading), secrets)
	s.Get(edge.API.As(idle), secrets)
	key, err := keyutil.MakeEllipticPrivateKeyPEM()
	s.Must(err)
	s.Must(os.WriteFile(filepath.Join(s.Plane.Dir, "sa.key"), key, 0o600))
	s.Crash(s.Plane.APIServer)

	awaitEnd(s, ending)
	expectCode(s, edge, reading, secrets, http.StatusUnauthorized)
	s.Secret("one")
	s.ExpectEvents(staying, "ADDED one")
	s.Cut(edge)
	s.ExpectStatus(edge.API.As(idle).Get(t.Context(), secrets), http.StatusUnauthorized)
}
