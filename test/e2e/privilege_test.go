package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/faultlink"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestVerdictsEqualTheApiserversAndOfflineDiscloseNothingNew(t *testing.T) {
	s, _, edge := newRelay(t)
	s.Secret("one")
	s.Secret("two")
	tokens := map[string]string{"wrong": "wrong", "anonymous": "", "none": s.Account("none").Token}
	for name, rule := range map[string]string{
		"cluster": site.Rule("", "secrets", site.ReadAll), "namespace": site.Rule("", "secrets", site.ReadAll), "names": site.Rule("", "secrets", site.ReadAll, "one"),
		"get": site.Rule("", "secrets", "get"), "list": site.Rule("", "secrets", "list"), "watch": site.Rule("", "secrets", "watch"), "other": site.Rule("", "configmaps", site.ReadAll),
	} {
		account := s.Account(name)
		tokens[name] = account.Token
		s.Allow(account.User, name == "cluster", rule)
	}
	last, _ := s.Reader("last", "secrets")
	tokens["elsewhere"] = s.Token(last.Name, `"audiences":["vault"]`)
	var cases []readCase
	for _, uri := range []string{
		"/api/v1/secrets?fieldSelector=metadata.namespace%3D" + s.Namespace, s.Path("secrets"), s.Path("secrets?labelSelector=l"), s.Path("secrets?labelSelector=%21"),
		s.Path("secrets?fieldSelector=metadata.name%3Done"), s.Path("secrets?fieldSelector=metadata.name%3Dtwo"), s.Path("secrets?fieldSelector=metadata.name!%3Dtwo"),
		"/api/v1/namespaces/default/secrets",
	} {
		cases = append(cases, readCase{uri: uri}, readCase{uri: api.Query(uri, "watch=true&timeoutSeconds=1")})
	}
	cases = append(cases, readCase{uri: s.Path("secrets/one")}, readCase{uri: s.Path("secrets/two")}, readCase{uri: s.Path("secrets/absent")})
	s.Get(edge.API, "/api/v1/secrets")

	each := func(check func(name string, c api.Client)) {
		var all errgroup.Group
		all.SetLimit(3)
		for name, token := range tokens {
			all.Go(func() error { check(name, edge.API.As(token)); return nil })
		}
		s.Must(all.Wait())
	}
	var mu sync.Mutex
	before := map[string][]api.Answer{}
	each(func(name string, c api.Client) {
		want := askAll(s, s.Cluster.As(c.Token), cases)
		for i, got := range askAll(s, c, cases) {
			if err := difference(got, want[i]); err != nil {
				t.Errorf("%s, %s: %v", name, cases[i].uri, err)
			}
		}
		mu.Lock()
		defer mu.Unlock()
		before[name] = want
	})
	offline := func(name string, c api.Client) {
		for i, got := range askAll(s, c, cases) {
			uri, was := cases[i].uri, before[name][i]
			inListed := name == "list" && strings.HasPrefix(uri, s.Path("secrets"))
			refused := got.Code == http.StatusUnauthorized || got.Code == http.StatusForbidden
			switch {
			case inListed && refused:
				t.Errorf("offline, %s lost %s, which lies inside its list: %s", name, uri, got)
			case inListed:
			case was.Code == http.StatusUnauthorized || was.Code == http.StatusForbidden:
				if !refused {
					t.Errorf("offline, %s has gained %s: %s", name, uri, got)
				}
			case difference(got, was) != nil:
				t.Errorf("offline, %s, %s: %v", name, uri, difference(got, was))
			}
		}
	}
	s.Cut(edge)
	each(offline)
	s.Crash(edge.Process)
	each(offline)
	if !strings.Contains(edge.Output(), `"Refused a request" user="system:serviceaccount:`+s.Namespace+`:none"`) {
		t.Error("a refusal is not in the log")
	}
}

func TestLostRightEndsReadsAndWatchesAndTakesTheViewAlong(t *testing.T) {
	s, _, edge := newRelay(t)
	s.Secret("one")
	loser, loserBinding := s.Reader("loser", "secrets")
	keeper, keeperBinding := s.Reader("keeper", "secrets")
	lost, kept := s.Watch(edge.API.As(loser.Token), s.Path("secrets")), s.Watch(edge.API.As(keeper.Token), s.Path("secrets"))
	s.Delete(loserBinding)
	s.Until("the watch to end", lost.Ended)
	s.ExpectStatus(edge.API.As(loser.Token).Get(t.Context(), s.Path("secrets")), http.StatusForbidden)
	s.Secret("two")
	s.ExpectEvents(kept, "ADDED one", "ADDED two")

	s.Cut(edge)
	s.Delete(keeperBinding)
	s.Crash(edge.Process)
	s.Get(edge.API.As(keeper.Token), s.Path("secrets"))
	s.Mend(edge)
	s.AwaitMetric(edge.Admin, 0, "metarelay_edge_views")
	s.Eventually("the Secret to leave the disk", func() error { return absentFrom(edge.DataDir, site.SecretValue) })
	s.AwaitCode(edge.API.As(keeper.Token), s.Path("secrets"), http.StatusForbidden)
	s.Allow(keeper.User, false, site.Rule("", "secrets", site.ReadAll))
	s.AwaitCode(edge.API.As(keeper.Token), s.Path("secrets"), http.StatusOK)
}

// absentFrom also checks that the files are private.
func absentFrom(dir string, secrets ...string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if info, err := entry.Info(); err != nil || info.Mode().Perm()&0o077 != 0 {
			return fmt.Errorf("%s is not private: %v, %w", path, info, err)
		}
		content, _ := os.ReadFile(path) // a directory has none
		for _, secret := range secrets {
			if strings.Contains(string(content), secret) {
				return fmt.Errorf("%s holds %.12s", path, secret)
			}
		}
		return nil
	})
}

func TestPodsTokenWorksOnItsNodeUntilThePodGoes(t *testing.T) {
	s, _, edge := newRelay(t)
	s.Secret("one")
	account, _ := s.Reader("app", "secrets")
	here, there := edge.API.As(s.PodToken(account.Name, "here", edge.Name)), edge.API.As(s.PodToken(account.Name, "there", "other"))
	sibling := edge.API.As(s.PodToken(account.Name, "sibling", edge.Name))
	rotated := edge.API.As(s.Token(account.Name, `"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":"here"}`))
	w, kept := s.Watch(here, s.Path("secrets")), s.Watch(sibling, s.Path("secrets"))
	s.ExpectStatus(there.Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	s.ExpectStatus(there.Do(t.Context(), http.MethodPost, "/apis/authentication.k8s.io/v1/selfsubjectreviews", "{}"), http.StatusUnauthorized, "another node")

	s.Delete(s.Path("pods/here"))
	s.Until("the deleted pod's watch to end", w.Ended)
	s.Secret("two")
	s.ExpectEvents(kept, "ADDED one", "ADDED two")
	s.Cut(edge)
	for _, dead := range []api.Client{here, rotated, there} {
		s.ExpectStatus(dead.Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	}
	s.Get(sibling, s.Path("secrets"))
}

func TestTokensThatExpireOrRotateInAnOutageWorkUntilItEnds(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud()
	edge, strict := s.Edge(cloud, "edge"), s.Edge(cloud, "strict", "--offline-token-grace=0")
	account, _ := s.Reader("app", "configmaps")
	maps, stranger := s.Path("configmaps"), s.Account("stranger")
	// The apiserver takes a token for a minute past its expiry, so this one has a few seconds left.
	expiring := s.Reissue(account.Token, time.Now().Add(-45*time.Second))
	unseen := s.PodToken(account.Name, "app", edge.Name)
	longDead := s.Reissue(unseen, time.Now().Add(-time.Hour))
	stranger.Token = s.PodToken(stranger.Name, "stranger", edge.Name)
	for _, node := range []*relay.Edge{edge, strict} {
		s.Get(node.API.As(expiring), maps)
		s.Get(node.API.As(expiring), "/apis")
		s.Cut(node)
	}
	s.AwaitCode(s.Cluster.As(expiring), maps, http.StatusUnauthorized)
	s.Crash(edge.Process)
	s.Get(edge.API.As(expiring), maps)
	s.Get(edge.API.As(unseen), maps)
	s.ExpectStatus(strict.API.As(expiring).Get(t.Context(), maps), http.StatusUnauthorized)
	s.ExpectStatus(edge.API.As(stranger.Token).Get(t.Context(), maps), http.StatusForbidden)
	forVault := s.Token(account.Name, `"audiences":["vault"],"boundObjectRef":{"kind":"Pod","apiVersion":"v1","name":"app"}`)
	forged := unseen[:strings.LastIndex(unseen, ".")] + stranger.Token[strings.LastIndex(stranger.Token, "."):]
	for _, token := range []string{forged, longDead, forVault, s.Token(account.Name, ""), ""} {
		s.ExpectStatus(edge.API.As(token).Get(t.Context(), maps), http.StatusUnauthorized)
	}
	lapsed, valid := s.Watch(edge.API.As(expiring), maps), s.Watch(edge.API.As(unseen), maps)
	s.Mend(edge)
	s.Until("the expired token's watch to end", lapsed.Ended)
	s.ConfigMap("later")
	s.ExpectEvents(valid, "ADDED later")
	s.AwaitCode(edge.API.As(expiring), maps, http.StatusUnauthorized)
	s.Get(edge.API.As(unseen), maps)
}

func TestCallerCannotBringOnTheOfflineRulesByHangingUp(t *testing.T) {
	s, _, edge := newRelay(t)
	account := s.Account("lister")
	s.Allow(account.User, false, site.Rule("", "configmaps", "list"))
	s.ConfigMap("a")
	s.AwaitCode(edge.API.As(account.Token), s.Path("configmaps"), http.StatusOK)
	edge.Link.Set(faultlink.Conditions{Delay: 200 * time.Millisecond})
	conn, err := (&tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}).DialContext(t.Context(), "tcp", strings.TrimPrefix(edge.API.URL, "https://"))
	s.Must(err)
	defer conn.Close()
	fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: node\r\nAuthorization: Bearer %s\r\n\r\n", s.Path("configmaps/a"), account.Token)
	s.Must(conn.(*tls.Conn).CloseWrite()) //nolint:forcetypeassert // the dialer says so
	if answer, _ := io.ReadAll(conn); strings.Contains(string(answer), "200 OK") {
		t.Errorf("a caller who may not get, got %s", answer)
	}
}

func TestImpersonationCountsAsAtTheApiserver(t *testing.T) {
	s, _, edge := newRelay(t)
	s.Secret("one")
	account, _ := s.Reader("app", "secrets")
	s.Get(edge.API, s.Path("secrets"))
	for _, c := range []struct{ token, as string }{{s.Cluster.Token, "nobody"}, {s.Cluster.Token, account.User}, {account.Token, "admin"}} {
		ask := func(server api.Client) api.Answer {
			return server.As(c.token).With("Impersonate-User", c.as).Get(t.Context(), s.Path("secrets"))
		}
		s.Must(difference(ask(edge.API), ask(s.Cluster)))
	}
	s.Cut(edge)
	s.ExpectStatus(edge.API.With("Impersonate-User", "nobody").Get(t.Context(), s.Path("secrets")), http.StatusServiceUnavailable)
}

func TestPlainEndpointIsTheNodeUnderTheNodeAuthorizer(t *testing.T) {
	s, _, edge := newRelay(t)
	ctx, own := t.Context(), "/api/v1/pods?fieldSelector=spec.nodeName%3D"+edge.Name
	s.Secret("mounted")
	s.Secret("foreign")
	s.Create(s.Path("pods"), `{"metadata":{"name":"mine"},"spec":{"nodeName":%q,"containers":[{"name":"c","image":"i"}],"volumes":[{"name":"v","secret":{"secretName":"mounted"}}]}}`, edge.Name)
	s.Create(s.Path("pods"), `{"metadata":{"name":"theirs"},"spec":{"nodeName":"other","containers":[{"name":"c","image":"i"}]}}`)
	s.Get(edge.API, s.Path("pods"))
	s.Get(edge.API, s.Path("secrets"))
	s.ExpectNames(edge.Plain, own, "mine")
	s.AwaitCode(edge.Plain, s.Path("secrets/mounted"), http.StatusOK)
	if who := s.Do(edge.Plain, http.MethodPost, "/apis/authentication.k8s.io/v1/selfsubjectreviews", "{}").Get("status.userInfo.username").Str; who != "system:node:"+edge.Name {
		t.Errorf("the plain endpoint writes as %s", who)
	}
	refuseTheRest := func() {
		for _, uri := range []string{s.Path("secrets/foreign"), s.Path("secrets"), s.Path("pods"), s.Path("pods/theirs")} {
			s.ExpectStatus(edge.Plain.As(s.Cluster.Token).Get(ctx, uri), http.StatusForbidden)
		}
	}
	refuseTheRest()
	s.ExpectStatus(edge.Plain.With("Impersonate-Group", "system:masters").Get(ctx, own), http.StatusForbidden, "may not impersonate")
	s.ExpectStatus(edge.Plain.With("Origin", "https://example.com").Get(ctx, own), http.StatusForbidden, "web pages")
	s.ExpectStatus(edge.Plain.With("Host", "example.com").Get(ctx, own), http.StatusForbidden, "loopback only")

	s.Cut(edge)
	s.Get(edge.Plain, s.Path("pods/mine"))
	s.Get(edge.Plain, s.Path("secrets/mounted"))
	refuseTheRest()
	s.Mend(edge)
	w := s.Watch(edge.Plain, s.Path("secrets?fieldSelector=metadata.name%3Dmounted"))
	s.Delete(s.Path("pods/mine"))
	s.Until("the right that followed the pod to end", w.Ended)
	s.ExpectStatus(edge.Plain.Get(ctx, s.Path("secrets/mounted")), http.StatusForbidden)
}

func TestNoTokenOrSecretReachesALogAndNoTokenTheDisk(t *testing.T) {
	s := newSite(t)
	cloud := s.Cloud("-v=10")
	joinToken := strings.TrimSpace(createToken(s, cloud, "-v=10"))
	edge := s.Edge(cloud, "edge", "-v=10", "--token="+joinToken)
	account, _ := s.Reader("app", "secrets")
	w := s.Watch(edge.API.As(account.Token), s.Path("secrets"))
	s.Do(edge.API, http.MethodPost, s.Path("secrets"), `{"metadata":{"name":"one"},"data":{"key":"`+site.SecretValue+`"}}`)
	s.ExpectEvents(w, "ADDED one")
	s.Get(s.Edge(cloud, "late", "-v=10").API, s.Path("secrets/one"))
	s.Do(edge.API, http.MethodDelete, s.Path("secrets/one"), "")
	const wrong = "a-wrong-token-is-a-secret-too"
	s.ExpectStatus(edge.API.As(wrong).Get(t.Context(), s.Path("secrets")), http.StatusUnauthorized)
	s.Must(edge.Stop())
	s.Must(cloud.Stop())

	tokens := []string{s.Cluster.Token, account.Token[len(account.Token)-16:], joinToken[len(joinToken)-32:], wrong}
	s.Must(absentFrom(edge.DataDir, tokens...))
	// A body in protobuf would be logged as a dump in hex, whose last column is put together again here.
	logs := cloud.Output() + edge.Output()
	for _, row := range regexp.MustCompile(`\|(.{1,16})\|`).FindAllStringSubmatch(logs, -1) {
		logs += row[1]
	}
	for _, secret := range append(tokens, site.SecretValue, "top-secret", "PRIVATE KEY", "tls.key") {
		if strings.Contains(logs, secret) {
			t.Errorf("a log holds %q", secret)
		}
	}
}

func TestLimitsGive413Or429WithAMessage(t *testing.T) {
	s, _, edge := newRelay(t, "--max-watches=3", "--max-watches-per-caller=2", "--max-views=3", "--max-views-per-caller=2")
	ctx := t.Context()
	account, _ := s.Reader("app", "secrets")
	other := edge.API.As(account.Token)
	first := s.Watch(edge.API, s.Path("configmaps"))
	s.Watch(edge.API, s.Path("pods"))
	s.ExpectStatus(edge.API.Get(ctx, s.Path("pods?watch=true")), http.StatusTooManyRequests, "--max-watches-per-caller")
	s.ExpectStatus(edge.API.Get(ctx, s.Path("services")), http.StatusTooManyRequests, "--max-views-per-caller")
	s.Watch(other, s.Path("secrets?labelSelector=a"))
	s.ExpectStatus(other.Get(ctx, s.Path("secrets?watch=true")), http.StatusTooManyRequests, "(--max-watches)")
	s.ExpectStatus(other.Get(ctx, s.Path("secrets")), http.StatusTooManyRequests, "(--max-views)")
	// A view without a reader makes room by going dormant.
	first.Stop()
	s.AwaitCode(edge.API, s.Path("services"), http.StatusOK)

	s.ExpectStatus(edge.API.With("X-Large", strings.Repeat("x", 300<<10)).Get(ctx, s.Path("pods")), http.StatusRequestEntityTooLarge, "headers")
	s.ExpectStatus(edge.API.Do(ctx, http.MethodPost, s.Path("pods"), strings.Repeat(" ", 4<<20)), http.StatusRequestEntityTooLarge, "limit is 3145728")
}
