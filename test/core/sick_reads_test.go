//go:build core

package core

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

// failConfigMaps answers the cloud's own calls for ConfigMaps with 500.
func failConfigMaps(s *site.Site, g *gateway, cloud *relay.Cloud) {
	s.T.Helper()
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != s.Path("configmaps") {
			return false
		}
		w.WriteHeader(http.StatusInternalServerError)
		return true
	})
	awaitTrouble(s, cloud, "configmaps", "failing")
}

// awaitUnsynced returns when the node has heard of the cloud's trouble with a view.
func awaitUnsynced(s *site.Site, edge *relay.Edge, uri string) {
	s.T.Helper()
	s.Until("the node to hear of it", func() bool { return strings.Contains(s.View(edge, uri).Get("problem").Str, "cannot follow") })
}

// newUnsyncedView has a node hold the ConfigMaps a and b, which the cloud then fails to follow.
func newUnsyncedView(t *testing.T) (*site.Site, *relay.Edge, string) {
	t.Helper()
	s, g, cloud, edge := newGatedRelay(t)
	maps := s.Path("configmaps")
	s.ConfigMap("a")
	s.ConfigMap("b")
	s.Get(edge.API, maps)
	failConfigMaps(s, g, cloud)
	awaitUnsynced(s, edge, maps)
	return s, edge, maps
}

func TestManyWatchesAtTheApiserverLeaveTheirCallerItsWrites(t *testing.T) {
	const count = 300
	t.Parallel()
	// In a shared apiserver, other tests' ConfigMaps push the first watch's version out of the history before the last has begun.
	s, g, cloud, edge := gatedRelayAt(site.New(t, nil, binaries))
	maps := s.Path("configmaps")
	s.CreateMany(maps, count, func(i int) string { return fmt.Sprintf(`{"metadata":{"name":"m%d"}}`, i) })
	watches := make([]*api.Watch, count)
	for i := range watches {
		watches[i] = follow(s, edge.API, fmt.Sprintf("%s?fieldSelector=metadata.name%%3Dm%d", maps, i))
	}
	failConfigMaps(s, g, cloud)
	s.DoMany(count, http.MethodPatch, func(i int) (string, string) { return fmt.Sprintf("%s/m%d", maps, i), `{"data":{"value":"second"}}` })
	for i, watch := range watches {
		s.ExpectEvents(watch, fmt.Sprint("MODIFIED m", i))
	}
	s.Do(edge.API, http.MethodPost, s.Path("secrets"), `{"metadata":{"name":"written"}}`)
}

func TestNoReadGoesBackBehindWhatTheApiserverHasShown(t *testing.T) {
	t.Parallel()
	const streaming = "?sendInitialEvents=true&resourceVersionMatch=NotOlderThan&allowWatchBookmarks=true"
	watchFor := func(query string) func(*site.Site, api.Client, *api.Watch) string {
		return func(s *site.Site, c api.Client, _ *api.Watch) string {
			return s.ExpectEvents(s.Watch(c, s.Path("configmaps")+query), "ADDED a", "ADDED b")[0].Get("data").Raw
		}
	}
	for name, read := range map[string]func(*site.Site, api.Client, *api.Watch) string{
		"page": func(s *site.Site, c api.Client, _ *api.Watch) string {
			return string(s.Get(c, s.Path("configmaps?limit=1")).Body)
		},
		"table": func(s *site.Site, c api.Client, _ *api.Watch) string {
			return string(s.Get(c.With("Accept", api.AsTable), s.Path("configmaps?includeObject=Object")).Body)
		},
		"watch with its state": watchFor(""),
		"streaming list":       watchFor(streaming),
		"open watch": func(s *site.Site, _ api.Client, open *api.Watch) string {
			return s.ExpectEvents(open, "MODIFIED a")[0].Get("data").Raw
		},
	} {
		t.Run(name, func(t *testing.T) {
			s, g, cloud, edge := newGatedRelay(t)
			s.ConfigMap("a")
			s.ConfigMap("b")
			s.Get(edge.API, s.Path("configmaps"))
			var open *api.Watch
			if name == "open watch" {
				open = follow(s, edge.API, s.Path("configmaps"))
			}
			failConfigMaps(s, g, cloud)
			awaitUnsynced(s, edge, s.Path("configmaps"))
			s.SetValue("a", "second")
			if got := read(s, edge.API, open); !strings.Contains(got, "second") {
				t.Fatalf("online, the change is not in %s", got)
			}
			s.Cut(edge)
			s.ExpectStatus(edge.API.Get(t.Context(), s.Path("configmaps")), http.StatusServiceUnavailable)
		})
	}
}

func TestNoReadGoesBackBehindALaterPage(t *testing.T) {
	s, edge, maps := newUnsyncedView(t)
	secondPage := func() string {
		next := s.Get(edge.API, maps+"?limit=1").Get("metadata.continue").Str
		return string(s.Get(edge.API, maps+"?limit=1&continue="+next).Body)
	}
	if got := secondPage(); !strings.Contains(got, `"name":"b"`) {
		t.Fatalf("the second page is %s", got)
	}
	s.SetValue("b", "second")
	if got := secondPage(); !strings.Contains(got, "second") {
		t.Fatalf("online, the change is not in %s", got)
	}
	s.Cut(edge)
	s.ExpectStatus(edge.API.Get(t.Context(), maps), http.StatusServiceUnavailable)
}

func TestViewThatIsFoundBehindIsListedAgainAndOutlastsAnOutage(t *testing.T) {
	s, g, _, edge := newGatedRelay(t)
	maps := s.Path("configmaps")
	s.ConfigMap("a")
	s.ConfigMap("b")
	open := follow(s, edge.API, maps)
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != maps || !isWatch(r) {
			return false
		}
		w.WriteHeader(http.StatusInternalServerError)
		return true
	})
	awaitUnsynced(s, edge, maps)
	s.SetValue("a", "second")
	s.ExpectEvents(open, "MODIFIED a")
	s.SetValue("a", "third")
	s.Do(edge.API, http.MethodDelete, maps+"/b", "")
	s.ConfigMap("c")
	s.ConfigMap("d")
	s.ExpectEvents(open, "MODIFIED a", "MODIFIED a", "DELETED b", "ADDED c", "ADDED d")
	s.Until("the view to have it all", func() bool { return s.View(edge, maps).Get("objects").Int() == 3 })
	crashOffline(s, edge)
	expectSame(s, edge.API, maps)
}

func TestWriteWaitsForAViewWhoseTroubleIsAboutToEnd(t *testing.T) {
	s, g, _, edge := newGatedRelay(t)
	maps := s.Path("configmaps")
	follow(s, edge.API, maps)
	var watches atomic.Int32
	g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != maps || !isWatch(r) || watches.Add(1) > 1 {
			return false
		}
		w.Header().Set("Retry-After", "4")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	awaitUnsynced(s, edge, maps)
	// The trouble is over when this watch has ended on time, after three seconds.
	s.Until("the cloud to watch again", func() bool { return watches.Load() > 1 })
	s.Do(edge.API, http.MethodPost, maps, `{"metadata":{"name":"written"}}`)
	crashOffline(s, edge)
	s.ExpectNames(edge.API, maps, "written")
}

func TestUnchangedViewOutlastsEveryKindOfReadWhileTheCloudFails(t *testing.T) {
	s, edge, maps := newUnsyncedView(t)
	s.ExpectEvents(s.Watch(edge.API, maps), "ADDED a", "ADDED b")
	s.Get(edge.API.With("Accept", api.AsTable), maps)
	for _, query := range []string{"", "?limit=1", "?limit=2", "?limit=500&resourceVersion=0"} {
		expectCurrent(s, edge.API, maps+query)
	}
	s.Secret("raises-the-version")
	online := s.Get(edge.API, maps).Version()
	s.Cut(edge)
	if offline := s.ExpectNames(edge.API, maps, "a b").Version(); offline < online {
		t.Errorf("the list has gone back from version %d to %d", online, offline)
	}
}

func TestWatchGoesOnFromAViewThatIsOlderThanTheApiserversHistory(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries)
	g := newGateway(s)
	cloud := s.CloudAs(g.kubeconfig(s, s.Cluster.Token), "--namespaces="+s.Namespace)
	edge, maps := s.Edge(cloud, "edge"), s.Path("configmaps")
	s.ConfigMap("a")
	old := follow(s, edge.API, maps)
	failConfigMaps(s, g, cloud)
	s.Secret("raises-the-version")
	s.Crash(s.Plane.APIServer)
	forwarded := func() float64 {
		return s.Metric(s.Cluster, "apiserver_longrunning_requests", `resource="configmaps"`, `scope="namespace"`)
	}
	s.Until("the watch to reach the apiserver, or to end", func() bool { return forwarded() > 0 || old.Ended() })
	listed := follow(s, edge.API, maps)
	s.Until("the next to do so", func() bool { return forwarded() > 1 || listed.Ended() || old.Ended() })
	s.SetValue("a", "second")
	s.ExpectEvents(old, "MODIFIED a")
	s.ExpectEvents(listed, "MODIFIED a")
}

func TestPagedListIsCurrentWhileTheApiserversCacheIsBroken(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, binaries)
	edge := s.Edge(s.Cloud(), "edge")
	s.Secret("a")
	s.Secret("b")
	s.Get(edge.API, s.Path("secrets"))
	etcdCall(s, "put", "/registry/secrets/kube-system/broken", undecodable)
	awaitUnsynced(s, edge, s.Path("secrets"))
	s.Delete(s.Path("secrets/b"))
	expectCurrent(s, edge.API, s.Path("secrets?limit=500"))
}
