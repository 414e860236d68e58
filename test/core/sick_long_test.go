//go:build core

package core

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const unsyncedMetric = "metarelay_cloud_unsynced_informers"

// newGatedRelay has a cloud whose calls a test can meddle with.
func newGatedRelay(t *testing.T) (*site.Site, *gateway, *relay.Cloud, *relay.Edge) {
	return gatedRelayAt(newSite(t))
}

func gatedRelayAt(s *site.Site) (*site.Site, *gateway, *relay.Cloud, *relay.Edge) {
	g := newGateway(s)
	cloud := s.CloudAs(g.kubeconfig(s, s.Cluster.Token), "--namespaces="+s.Namespace)
	return s, g, cloud, s.Edge(cloud, "edge")
}

func isWatch(r *http.Request) bool { return r.URL.Query().Has("watch") }

func awaitTrouble(s *site.Site, cloud *relay.Cloud, resource, cause string) {
	s.T.Helper()
	s.AwaitMetric(cloud.Admin, 1, unsyncedMetric, fmt.Sprintf("resource=%q", resource), fmt.Sprintf("cause=%q", cause))
	s.AwaitLog(cloud, fmt.Sprintf("resource=%q cause=%q", resource, cause))
}

// expectCurrent checks at the first try that a read has the apiserver's answer, and no warning.
func expectCurrent(s *site.Site, c api.Client, uri string) {
	s.T.Helper()
	got, want := s.Get(c, uri), s.Get(s.Cluster, uri)
	for _, part := range []string{"items", "data", "metadata.uid"} {
		if got.Get(part).Raw != want.Get(part).Raw || got.Header.Get("Warning") != "" {
			s.T.Fatalf("%s is %s with the warning %q, and in the cluster %s", uri, got, got.Header.Get("Warning"), want)
		}
	}
}

// etcdCall calls the main etcd's own API. The values are put in base64 for it.
func etcdCall(s *site.Site, method, key, value string) {
	s.T.Helper()
	const flag = "--listen-client-urls="
	args := s.Plane.Etcd.Args
	etcd := api.New(strings.TrimPrefix(args[slices.IndexFunc(args, func(arg string) bool { return strings.HasPrefix(arg, flag) })], flag), "")
	encode := base64.StdEncoding.EncodeToString
	s.Do(etcd, http.MethodPost, "/v3/kv/"+method, fmt.Sprintf(`{"key":%q,"value":%q}`, encode([]byte(key)), encode([]byte(value))))
}

func TestUndecryptableSecretTakesNothingElseAway(t *testing.T) {
	t.Parallel()
	const broken = "/registry/secrets/kube-system/broken"
	s := site.New(t, nil, binaries)
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	for _, name := range []string{"held", "changed", "new"} {
		s.Secret(name)
	}
	s.Get(edge.API, s.Path("secrets/changed"))
	watch := follow(s, edge.API, s.Path("secrets?fieldSelector=metadata.name%3Dheld"))

	etcdCall(s, "put", broken, undecodable)
	s.Until("the informer to fail", func() bool { return s.Metric(cloud.Admin, unsyncedMetric, `resource="secrets"`) == 1 })
	s.AwaitLog(cloud, `resource="secrets" cause=`)
	s.Patch(s.Path("secrets/changed"), `{"stringData":{"key":"second"}}`)
	expectAllCurrent := func(stored ...string) {
		t.Helper()
		// A view answers with its age until it has heard of the trouble, on each link anew.
		for _, name := range stored {
			awaitUnsynced(s, edge, s.Path("secrets?fieldSelector=metadata.name%3D"+name))
		}
		for _, name := range []string{"held", "changed", "new"} {
			expectCurrent(s, edge.API, s.Path("secrets/"+name))
		}
		s.ExpectStatus(edge.API.Get(t.Context(), s.Path("secrets/absent")), http.StatusNotFound)
	}
	expectAllCurrent("held", "changed")
	s.Do(edge.API, http.MethodPost, s.Path("secrets"), `{"metadata":{"name":"brief"}}`)
	s.Do(edge.API, http.MethodDelete, s.Path("secrets/brief"), "")

	s.Crash(cloud.Process)
	s.AwaitOnline(edge)
	expectAllCurrent("held", "changed", "new")
	newcomer := s.Edge(cloud, "newcomer")
	expectCurrent(s, newcomer.API, s.Path("secrets/new"))
	if !s.ListedNode(cloud, newcomer.Name).Exists() {
		t.Error("`node list` lacks the newcomer")
	}
	s.Command(cloud, "node", "revoke", newcomer.Name)
	s.Until("the revocation to count", func() bool { return !newcomer.Online(t.Context()) })

	// What has not changed is there in an outage, however often it was read meanwhile.
	s.Cut(edge)
	s.Get(edge.API, s.Path("secrets/held"))
	s.Mend(edge)
	s.Get(edge.API, s.Path("secrets/new"))

	etcdCall(s, "deleterange", broken, "")
	s.AwaitMetric(cloud.Admin, 0, unsyncedMetric)
	for _, name := range []string{"new", "changed"} {
		s.AwaitView(edge, s.Path("secrets?fieldSelector=metadata.name%3D"+name), "live")
	}
	s.Patch(s.Path("secrets/held"), `{"stringData":{"key":"second"}}`)
	s.ExpectEvents(watch, "MODIFIED held")
	s.Cut(edge)
	s.Get(edge.API, s.Path("secrets/new"))
	if got := s.Get(edge.API, s.Path("secrets/changed")).Get("data.key").Str; got == site.SecretValue {
		t.Error("offline, the changed Secret is back at its first value")
	}
}

func TestCloudWaitsOut429AndResumes(t *testing.T) {
	const retryAfter = 30
	s, g, cloud, edge := newGatedRelay(t)
	maps := s.Path("configmaps")
	s.ConfigMap("doomed")
	s.ConfigMap("changed")
	watch := follow(s, edge.API, maps)

	var until atomic.Pointer[time.Time]
	var tooEarly atomic.Int32
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.URL.Path != maps:
			return false
		case isWatch(r) && until.CompareAndSwap(nil, new(time.Now().Add(retryAfter*time.Second))):
		case until.Load() != nil && time.Now().Before(*until.Load()):
			tooEarly.Add(1)
		default:
			return false
		}
		// A proxy's Status may have the wait in its header alone.
		w.Header().Set("Retry-After", fmt.Sprint(retryAfter))
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusTooManyRequests)
		fmt.Fprint(w, `{"kind":"Status","apiVersion":"v1","status":"Failure","reason":"TooManyRequests","code":429}`)
		return true
	})
	awaitTrouble(s, cloud, "configmaps", "throttled")

	if answer := s.Do(edge.API, http.MethodDelete, maps+"/doomed", ""); answer.Get("status").Str != "Success" {
		t.Errorf("the deletion is answered with %s", answer)
	}
	s.ExpectStatus(edge.API.Get(t.Context(), maps+"/doomed"), http.StatusNotFound)
	s.SetValue("changed", "second")
	s.SetValue("changed", "third")
	awaitUnsynced(s, edge, maps)
	expectCurrent(s, edge.API, maps)
	expectCurrent(s, edge.API, maps+"/changed")

	s.ExpectEvents(watch, "DELETED doomed", "MODIFIED changed", "MODIFIED changed")
	s.AwaitView(edge, maps, "live")
	s.AwaitMetric(cloud.Admin, 0, unsyncedMetric)
	if relists := s.Metric(cloud.Admin, "metarelay_cloud_relists_total"); relists != 0 || tooEarly.Load() != 0 {
		t.Errorf("the cloud has listed again %v times, and made %d calls before it was to", relists, tooEarly.Load())
	}
	s.Cut(edge)
	s.ExpectNames(edge.API, maps, "changed")
}

func TestReadsAndWatchesGoOnWhileTheCloudsInformerFails(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		code        int
		onlyWatches bool
		cause       string
	}{
		"forbidden":          {http.StatusForbidden, false, "forbidden"},
		"watch forbidden":    {http.StatusForbidden, true, "forbidden"},
		"failing":            {http.StatusInternalServerError, false, "failing"},
		"watch ends at once": {http.StatusOK, true, "failing"},
		"throttled for good": {http.StatusTooManyRequests, true, "throttled"},
	} {
		t.Run(name, func(t *testing.T) {
			s, g, cloud, edge := newGatedRelay(t)
			maps, selected := s.Path("configmaps"), s.Path("configmaps?labelSelector=in")
			s.ConfigMap("a", `"in":"yes"`)
			s.ConfigMap("b")
			old := follow(s, edge.API, selected)
			g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
				if r.URL.Path != maps || c.onlyWatches && !isWatch(r) {
					return false
				}
				w.WriteHeader(c.code)
				return true
			})
			awaitTrouble(s, cloud, "configmaps", c.cause)

			s.SetValue("a", "second")
			s.ExpectEvents(old, "MODIFIED a")
			for _, uri := range []string{selected, maps + "/b", maps + "/a", maps, maps + "?limit=1"} {
				expectCurrent(s, edge.API, uri)
			}
			fresh, resumed := s.Watch(edge.API, selected), follow(s, edge.API, maps)
			s.ExpectEvents(fresh, "ADDED a")
			s.SetValue("a", "third")
			s.ExpectEvents(fresh, "ADDED a", "MODIFIED a")
			s.ExpectEvents(resumed, "MODIFIED a")

			g.stopMeddling()
			s.AwaitView(edge, maps, "live")
			s.AwaitView(edge, selected, "live")
			s.AwaitMetric(cloud.Admin, 0, unsyncedMetric)
			s.SetValue("a", "fourth")
			s.ExpectEvents(old, "MODIFIED a", "MODIFIED a", "MODIFIED a")
			s.AwaitSame(edge.API, maps)
			s.Cut(edge)
			expectSame(s, edge.API, maps)
			s.SetValue("a", "fifth")
			s.Mend(edge)
			s.ExpectEvents(old, "MODIFIED a", "MODIFIED a", "MODIFIED a", "MODIFIED a")
		})
	}
}

func TestWritesAnswerStandsWhenTheCloudCannotList(t *testing.T) {
	s, g, _, edge := newGatedRelay(t)
	maps := s.Path("configmaps")
	for _, name := range []string{"a", "b", "c"} {
		s.ConfigMap(name)
	}
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != maps || isWatch(r) {
			return false
		}
		w.WriteHeader(http.StatusInternalServerError)
		return true
	})
	s.Do(edge.API, http.MethodDelete, maps+"/a", "")
	s.ExpectNames(edge.API, maps, "b c")
	s.Do(edge.API, http.MethodDelete, maps, "")
	s.ExpectNames(edge.API, maps, "")
}

func TestSmallViewIsServedAndHeldWhileTheFirstListTakesLong(t *testing.T) {
	s, g, cloud, edge := newGatedRelay(t)
	maps, release := s.Path("configmaps"), make(chan struct{})
	s.ConfigMap("a")
	g.meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		if query := r.URL.Query(); r.URL.Path == maps && !query.Has("fieldSelector") && query.Get("limit") != "1" {
			select {
			case <-release:
			case <-r.Context().Done():
			}
		}
		return false
	})
	expectCurrent(s, edge.API, maps+"/a")
	s.Cut(edge)
	s.Get(edge.API, maps+"/a")
	s.Mend(edge)
	watch := follow(s, edge.API, maps+"?fieldSelector=metadata.name%3Da")
	awaitTrouble(s, cloud, "configmaps", "slow")
	s.SetValue("a", "second")
	s.ExpectEvents(watch, "MODIFIED a")
	close(release)
	s.AwaitView(edge, maps+"?fieldSelector=metadata.name%3Da", "live")
	s.AwaitMetric(cloud.Admin, 0, unsyncedMetric)
}

func TestAPIThatIgnoresSendInitialEventsIsListed(t *testing.T) {
	s, g, _, edge := newGatedRelay(t)
	g.meddle(func(_ http.ResponseWriter, r *http.Request) bool {
		query := r.URL.Query()
		if query.Has("sendInitialEvents") {
			query.Del("sendInitialEvents")
			query.Del("resourceVersionMatch")
			// With bookmarks, the apiserver would mark the end of the first state all the same.
			query.Del("allowWatchBookmarks")
			r.URL.RawQuery = query.Encode()
		}
		return false
	})
	s.ConfigMap("a")
	watch := follow(s, edge.API, s.Path("configmaps"))
	s.ConfigMap("b")
	s.ExpectEvents(watch, "ADDED b")
	s.Cut(edge)
	s.ExpectNames(edge.API, s.Path("configmaps"), "a b")
}

func TestRightSurvivesReviewsThatAreLostAtANewReplica(t *testing.T) {
	s, g, cloud, edge := newGatedRelay(t)
	watch := follow(s, edge.API, s.Path("configmaps"))
	var lost atomic.Int32
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		body, _ := io.ReadAll(r.Body) // the apiserver refuses a part
		r.Body = io.NopCloser(bytes.NewReader(body))
		if !strings.HasSuffix(r.URL.Path, "/subjectaccessreviews") || !bytes.Contains(body, []byte("list")) && !bytes.Contains(body, []byte("watch")) {
			return false
		}
		lost.Add(1)
		w.WriteHeader(http.StatusBadGateway)
		return true
	})
	s.Crash(cloud.Process)
	s.Until("reviews to be lost twice over, or the watch to end", func() bool { return lost.Load() >= 8 || watch.Ended() })
	g.stopMeddling()
	s.ConfigMap("a")
	s.ExpectEvents(watch, "ADDED a")
}
