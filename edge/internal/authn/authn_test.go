package authn

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/metarelay/metarelay/edge/internal/contact"
	"github.com/metarelay/metarelay/edge/internal/nodetest"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// fixture is an authenticator whose cloud accepts what the test says.
type fixture struct {
	*Authenticator
	t     *testing.T
	cloud *nodetest.Cloud
	key   jose.JSONWebKey

	mu        sync.Mutex
	published []byte
	orphans   []string
}

func inBubble(t *testing.T, test func(*fixture)) {
	nodetest.InBubble(t, func(t *testing.T) {
		f := &fixture{t: t, cloud: nodetest.NewCloud()}
		f.rotateKey()
		s := nodetest.Store(t)
		f.Authenticator = New(Options{
			NodeName: "here", Key: []byte("key"), Store: s, Uplink: f.cloud.Uplink, Contact: contact.New(s, f.cloud.Uplink, 24*time.Hour, time.Time{}),
			PodGone: func(*satoken.Claims) bool { return false }, HoldsRight: func(string) bool { return true },
			SigningKeys: func() []byte {
				f.mu.Lock()
				defer f.mu.Unlock()
				return f.published
			},
			Orphaned: func(identity string) { f.orphans = append(f.orphans, identity) },
		})
		f.cloud.Connect()
		f.cloud.Greet(false, 0)
		test(f)
		f.followers.background.Stop()
	})
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) rotateKey() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	f.must(err)
	f.key = jose.JSONWebKey{Key: key, KeyID: rand.Text()}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.published, err = json.Marshal(jose.JSONWebKeySet{Keys: []jose.JSONWebKey{f.key.Public()}})
	f.must(err)
}

func (f *fixture) restart() {
	f.followers.background.Stop()
	f.Authenticator = New(f.options)
}

func (f *fixture) token(pod, audience string, life time.Duration) Credential {
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: f.key}, nil)
	f.must(err)
	signed, err := signer.Sign(fmt.Appendf(nil, `{"iss":"i","aud":[%q],"exp":%d,"jti":%q,"kubernetes.io":{"namespace":"n","serviceaccount":{"name":"a","uid":"a"},"pod":{"name":%q,"uid":%[4]q}}}`,
		audience, time.Now().Add(life).Unix(), rand.Text(), pod))
	f.must(err)
	text, err := signed.CompactSerialize()
	f.must(err)
	return Credential{Token: text}
}

func (f *fixture) review(credential Credential, verdict *protocol.Verdict) *Principal {
	f.cloud.Answer(func(protocol.Frame) protocol.Frame { return verdict })
	principal, _, err := f.Review(f.t.Context(), credential, "", protocol.Scope{})
	f.must(err)
	return principal
}

func (f *fixture) accept(credential Credential, identity string) *Principal {
	tracked := satoken.Read(credential.Token) != nil
	return f.review(credential, &protocol.Verdict{User: "system:serviceaccount:n:a", Identity: []byte(identity), Audiences: []string{"api"}, Tracked: tracked, Followed: true})
}

func (f *fixture) refuse(credential Credential) { f.review(credential, &protocol.Verdict{}) }

func revoked(p *Principal) bool {
	select {
	case <-p.Revoked:
		return true
	default:
		return false
	}
}

func TestRefusalOfOneTokenEndsItsPodsOthersUntilOneIsAccepted(t *testing.T) {
	inBubble(t, func(f *fixture) {
		known, sibling := f.accept(f.token("pod", "api", time.Hour), "pod"), f.accept(f.token("sibling", "api", time.Hour), "sibling")
		f.refuse(f.token("pod", "api", time.Hour))
		if !revoked(known) || revoked(sibling) || !slices.Equal(f.orphans, known.Identities) {
			t.Errorf("revoked are the pod: %v, its sibling: %v; orphaned are %v", revoked(known), revoked(sibling), f.orphans)
		}
		f.restart()
		if f.Offline(f.token("pod", "api", 2*time.Hour)) != nil || f.Offline(f.token("sibling", "api", time.Hour)) == nil {
			t.Error("offline, the refusal must hold for its pod and for no other")
		}
		f.accept(f.token("pod", "api", time.Hour), "pod")
		if f.Offline(f.token("pod", "api", time.Hour)) == nil {
			t.Error("the refusal outlasts the apiserver's later yes")
		}
	})
}

func TestSomeRefusalsSayNothingOfAPod(t *testing.T) {
	inBubble(t, func(f *fixture) {
		underOldKey := f.token("pod", "api", time.Hour)
		f.accept(underOldKey, "pod")
		f.rotateKey()
		current := f.token("pod", "api", time.Hour)
		known := f.accept(current, "pod")
		forged := Credential{Token: current.Token[:len(current.Token)-8] + "AAAAAAAA"}
		for name, token := range map[string]Credential{
			"expired": f.token("pod", "api", -time.Second), "for another audience": f.token("pod", "vault", time.Hour), "forged": forged, "under a withdrawn key": underOldKey,
		} {
			f.refuse(token)
			if revoked(known) || f.Offline(f.token("pod", "api", time.Hour)) == nil {
				t.Errorf("the refusal of a token %s has ended its pod", name)
			}
			if f.Offline(token) != nil {
				t.Errorf("a refused token %s works offline", name)
			}
		}
	})
}

func TestPodThatIsReviewedAloneLendsNothingAfterItsTokenRotates(t *testing.T) {
	inBubble(t, func(f *fixture) {
		first := f.token("trusted", "api", time.Minute)
		f.review(first, &protocol.Verdict{User: "system:serviceaccount:n:a", Identity: []byte("trusted"), Audiences: []string{"api"}, Tracked: true, Personal: true})
		f.accept(f.token("trusted", "api", time.Hour), "trusted")
		time.Sleep(5 * time.Minute)
		f.refuse(first)
		if lenders := f.Offline(f.token("other", "api", time.Hour)).Identities; len(lenders) != 0 {
			t.Errorf("another pod has the rights of %v", lenders)
		}
	})
}

func TestTokenIsFollowedOnlyWhileItsEndWouldGoUnseen(t *testing.T) {
	inBubble(t, func(f *fixture) {
		followed := func(credential Credential) bool {
			synctest.Wait()
			f.followers.mu.Lock()
			defer f.followers.mu.Unlock()
			return f.followers.byKey[f.Key(credential)] != nil
		}
		pod, opaque := f.token("pod", "api", 24*time.Hour), Credential{Token: "opaque"}
		principal := f.accept(pod, "pod")
		f.accept(opaque, "user")
		time.Sleep(idleFor / 2)
		if followed(pod) || !followed(opaque) {
			t.Errorf("followed are the pod: %v, the opaque token: %v", followed(pod), followed(opaque))
		}
		time.Sleep(idleFor)
		if followed(opaque) {
			t.Error("a token that nobody uses stays in memory")
		}
		f.Watching(f.t.Context(), pod)
		f.cloud.Answer(func(protocol.Frame) protocol.Frame { return &protocol.Verdict{} })
		time.Sleep(time.Minute)
		if revoked(principal) {
			t.Error("the pod's token was reviewed for no reason")
		}
		f.rotateKey()
		time.Sleep(time.Minute)
		if !revoked(principal) {
			t.Error("a watch outlasts the key that signed its token")
		}
	})
}

func TestNodeIsAPrincipalWithoutATokenOrAGrace(t *testing.T) {
	inBubble(t, func(f *fixture) {
		node, opaque := Credential{AsNode: true}, Credential{Token: "opaque"}
		f.accept(node, "node")
		f.accept(opaque, "user")
		f.cloud.Cut()
		if f.Known(opaque) == nil {
			t.Error("the token has no grace")
		}
		time.Sleep(25 * time.Hour)
		if f.Known(node) == nil || f.Known(opaque) != nil || f.Offline(opaque) != nil {
			t.Error("past the grace, the node must be known and the token must not")
		}
	})
}

func TestUserWithTheMostEntriesMakesRoom(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.callers.accept("modest", &caller{User: "modest", Identity: "modest"})
		for i := range 5 {
			time.Sleep(time.Second)
			f.callers.accept(fmt.Sprint(i), &caller{User: "greedy", Identity: "greedy"})
		}
		f.callers.edit(func(ch *change) { ch.makeRoom(ch.accepted, 6) })
		_, modest := f.callers.get("modest")
		if _, oldest := f.callers.get("0"); oldest || !modest || len(f.callers.accepted) != 5 {
			t.Errorf("left are %v", f.callers.accepted)
		}
	})
}
