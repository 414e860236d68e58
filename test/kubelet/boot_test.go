//go:build linux && node

package kubelet

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// A node gets a token only for a pod with a volume for it.
const tokenVolume = `{"name":"t","projected":{"sources":[{"serviceAccountToken":{"path":"t"}},{"serviceAccountToken":{"path":"v","audience":"vault"}}]}}`

const withToken = `"serviceAccountName":"till","volumes":[` + tokenVolume + `],`

const volumes = `"serviceAccountName":"till","volumes":[` + tokenVolume + `,{"name":"s","secret":{"secretName":"s"}},{"name":"c","configMap":{"name":"c"}},
	{"name":"p","persistentVolumeClaim":{"claimName":"p"}}],`

// withVolumes makes a pod that has one of each kind, and returns what its kubelet gets for them.
func (n *node) withVolumes() (uid string, needed []string) {
	n.Secret("s")
	n.ConfigMap("c")
	n.Create("/api/v1/persistentvolumes", `{"metadata":{"name":%q},"spec":{"accessModes":["ReadWriteOnce"],"capacity":{"storage":"1"},"hostPath":{"path":"/p"},
		"claimRef":{"namespace":%[1]q,"name":"p"}}}`, n.Namespace)
	n.Create(n.Path("persistentvolumeclaims"), `{"metadata":{"name":"p"},"spec":{"volumeName":%q,"accessModes":["ReadWriteOnce"],"resources":{"requests":{"storage":"1"}}}}`, n.Namespace)
	uid = n.pod("till", "", volumes)
	return uid, []string{n.Path("secrets/s"), n.Path("configmaps/c"), n.Path("persistentvolumeclaims/p"), n.Path("pods/till"), "/api/v1/nodes/" + n.Name}
}

func TestTokenFromAnOfflineBootWorksThereAndWritesAfterTheRejoin(t *testing.T) {
	n := newNode(t)
	s, ctx := n.Site, t.Context()
	account := s.Account("till")
	s.Allow(account.User, false, site.Rule("", "configmaps", "get,list,watch,create"))
	uid, _ := n.withVolumes()
	// This one expires in ten minutes, and so is of no use after a long outage.
	const brief = `"expirationSeconds":600,`
	s.Eventually("a token", func() error { return n.token("till", "till", uid, brief).Err() })
	issued := n.mustToken("till", "till", uid, brief)
	s.AwaitCode(n.API.As(issued), s.Path("configmaps"), http.StatusOK)
	s.Get(n.kubelet, s.Path("secrets/s"))
	late := n.pod("late", "", withToken)
	s.Account("other")

	n.powerCut()
	token, latesToken := n.mustToken("till", "till", uid, brief), n.mustToken("till", "late", late, brief)
	forVault := n.mustToken("till", "till", uid, `"audiences":["vault"],`)
	pod := n.API.As(token)
	s.Get(pod, s.Path("configmaps/c"))
	s.Get(n.API.As(latesToken), s.Path("configmaps/c"))
	watch := s.Watch(pod, s.Path("configmaps?fieldSelector=metadata.name%3Dwritten"))
	s.ExpectStatus(pod.Get(ctx, s.Path("secrets/s")), http.StatusForbidden)
	s.ExpectStatus(pod.Get(ctx, n.podsPath()), http.StatusForbidden)
	s.ExpectStatus(pod.Do(ctx, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"early"}}`), http.StatusServiceUnavailable)
	s.ExpectStatus(n.API.As(forVault).Get(ctx, s.Path("configmaps/c")), http.StatusUnauthorized)
	s.ExpectStatus(n.API.As(token[:len(token)-4]+"AAAA").Get(ctx, s.Path("configmaps/c")), http.StatusUnauthorized)
	s.ExpectStatus(n.token("other", "till", uid, ""), http.StatusServiceUnavailable)
	s.ExpectStatus(n.token("till", "till", "another-uid", ""), http.StatusServiceUnavailable)
	s.ExpectStatus(pod.Do(ctx, http.MethodPost, s.Path("serviceaccounts/till/token"), `{}`), http.StatusServiceUnavailable)

	s.Mend(n.Edge)
	s.Do(pod, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"written"}}`)
	s.ExpectEvents(watch, "ADDED written")
	if user := s.Do(pod, http.MethodPost, whoAmI, "{}").Get("status.userInfo"); user.Get("username").Str != account.User || !strings.Contains(user.Raw, uid) {
		t.Errorf("the pod is %s", user)
	}
	s.ExpectStatus(s.Cluster.As(token).Get(ctx, s.Path("configmaps")), http.StatusUnauthorized)
	if answer := n.API.As(forVault).Get(ctx, s.Path("configmaps/c")); answer.OK() {
		t.Errorf("a token for another audience gets %s", answer)
	}
	s.Delete(s.Path("pods/till"))
	s.AwaitCode(pod, s.Path("configmaps/c"), http.StatusUnauthorized)
	s.Until("the watch to end", watch.Ended)
	for _, secret := range []string{issued, token} {
		if strings.Contains(n.Output(), secret[len(secret)-20:]) {
			t.Error("a token is in the log")
		}
	}
}

// After a month the apiserver's token is still good. After more than a year, the node must sign its own.
func TestNodeBootsAfterAMonthOrAYearOffline(t *testing.T) {
	n := newNode(t)
	s := n.Site
	skewed, err := relay.BuildSkewedEdge(t.Context(), t.TempDir())
	s.Must(err)
	s.Allow(s.Account("till").User, false, site.Rule("", "configmaps", "get,list,watch,create"))
	uid, needed := n.withVolumes()
	const usual = `"expirationSeconds":3607,`
	s.Eventually("a token", func() error { return n.token("till", "till", uid, usual).Err() })
	s.AwaitCode(n.API.As(n.mustToken("till", "till", uid, usual)), s.Path("configmaps"), http.StatusOK)
	for _, uri := range needed {
		s.AwaitCode(n.kubelet, uri, http.StatusOK)
	}

	var pod api.Client
	for _, days := range []int{31, 400} {
		n.Skew(skewed, 24*days)
		n.powerCut()
		date, err := http.ParseTime(s.Get(n.Admin, "/healthz").Header.Get("Date"))
		if off := time.Until(date).Round(time.Hour); err != nil || off != time.Duration(days)*24*time.Hour {
			t.Fatalf("the edge's clock is %s ahead, not %d days: %v", off, days, err)
		}
		for _, uri := range append(needed, n.podsPath(), "/api/v1/services") {
			s.Get(n.kubelet, uri)
		}
		pod = n.API.As(n.mustToken("till", "till", uid, usual))
		s.Get(pod, s.Path("configmaps/c"))
	}

	// The cluster's clock cannot be set, so the node's goes back.
	n.Skew(skewed, 0)
	n.powerCut()
	s.Mend(n.Edge)
	s.Do(pod, http.MethodPost, s.Path("configmaps"), `{"metadata":{"name":"written"}}`)
}

func TestRealTokensAreGivenAgainWhereOthersMustTakeThem(t *testing.T) {
	key := filepath.Join(t.TempDir(), "key")
	if err := os.WriteFile(key, []byte(strings.Repeat("k", 32)), 0o600); err != nil {
		t.Fatal(err)
	}
	n := newNode(t, "--encryption-key-file="+key)
	n.Account("till")
	const usual, forVault = `"expirationSeconds":3607,`, `"audiences":["vault"],`
	uid := n.pod("till", "", withToken)
	before := []string{n.mustToken("till", "till", uid, usual), n.mustToken("till", "till", uid, forVault)}
	n.powerCut()
	if after := []string{n.mustToken("till", "till", uid, usual), n.mustToken("till", "till", uid, forVault)}; !slices.Equal(before, after) {
		t.Error("the node has signed a token though it had the apiserver's")
	}
	if files := n.Files(n.DataDir).Holding(append(before, "PRIVATE KEY-----")...); len(files) > 0 {
		t.Errorf("%v give a token or a key away", files)
	}
}

func TestNoOtherCallerTakesWhatTheKubeletNeeds(t *testing.T) {
	n := newNode(t, "--disk-budget=2Mi", "--max-views=4", "--max-watches=4", "--view-idle-time=100ms")
	s := n.Site
	s.Account("till")
	uid, needed := n.withVolumes()
	// The kubelet first finds these in another caller's views.
	for _, resource := range []string{"secrets", "configmaps", "persistentvolumeclaims"} {
		w := s.Watch(n.API, s.Path(resource))
		for _, uri := range needed {
			if strings.Contains(uri, "/"+resource+"/") {
				s.AwaitCode(n.kubelet, uri, http.StatusOK)
			}
		}
		w.Stop()
	}
	s.Get(n.kubelet, "/api/v1/nodes/"+n.Name)
	for round := range 6 {
		s.Bulk("secrets", fmt.Sprint("g", round), 3, 150<<10)
		uri := s.Path(fmt.Sprint("secrets?labelSelector=group%3Dg", round))
		if round < 2 {
			s.Get(n.API, uri)
		} else {
			s.Watch(n.API, uri)
		}
	}
	if evictions := s.Metric(n.Admin, "metarelay_edge_evictions_total"); evictions == 0 {
		t.Fatal("the budget has forced nothing out")
	}

	// The others now have all the views, watches and disk that there are.
	large := s.Bulk("secrets", "large", 1, 400<<10)
	n.pod("second", "", fmt.Sprintf(`"volumes":[{"name":"s","secret":{"secretName":%q}}],`, large.Name(0)))
	s.AwaitCode(n.kubelet, large.Path(0), http.StatusOK)
	s.Watch(n.kubelet, s.Path("secrets?fieldSelector=metadata.name%3D"+large.Name(0)))
	changed := s.Patch(s.Path("persistentvolumeclaims/p"), `{"metadata":{"labels":{"a":"b"}}}`).Version()
	s.Until("the claim's change", func() bool { return s.Get(n.kubelet, s.Path("persistentvolumeclaims/p")).Version() == changed })

	n.powerCut()
	for _, uri := range append(needed, large.Path(0)) {
		s.Get(n.kubelet, uri)
	}
	n.mustToken("till", "till", uid, "")

	// What no pod needs any more is let go.
	s.Mend(n.Edge)
	s.Delete(s.Path("pods/second"))
	s.Until("the Secret to be unpinned", func() bool {
		return !s.View(n.Edge, s.Path("secrets?fieldSelector=metadata.name="+large.Name(0))).Get("pinned").Bool()
	})
}
