//go:build core

package core

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/site"
)

func defaultToGrey(s *site.Site, crd site.CRD) {
	s.T.Helper()
	s.Do(s.Cluster.With("Content-Type", "application/json-patch+json"), http.MethodPatch, crd.Definition,
		`[{"op":"add","path":"/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/color/default","value":"grey"}]`)
}

func TestNewDefaultOfACRDReachesNodesAsChanges(t *testing.T) {
	t.Parallel()
	// The apiserver closes the old watches some seconds after the change. The two delays put that before and after the cloud's own renewal.
	for name, c := range map[string]struct {
		delay      time.Duration
		mayGetCRDs bool
	}{"early": {0, true}, "late": {5 * time.Second, true}, "late, for a cloud that may not get CRDs": {13 * time.Second, false}} {
		t.Run(name, func(t *testing.T) {
			s, g, cloud, edge := newGatedRelay(t)
			away, crd := s.Edge(cloud, "away"), s.CRD("mice")
			g.meddle(func(w http.ResponseWriter, r *http.Request) bool {
				if c.mayGetCRDs || r.URL.Path != crd.Definition {
					return false
				}
				w.WriteHeader(http.StatusForbidden)
				return true
			})
			for _, name := range []string{"busy", "quiet"} {
				s.Create(crd.Path, "%s", crd.Object(name, ""))
			}
			watch := follow(s, edge.API, crd.Path+"?allowWatchBookmarks=true")
			s.Get(away.API, crd.Path)
			s.Cut(away)

			ctx, stop := context.WithCancel(t.Context())
			var writing sync.WaitGroup
			defer writing.Wait()
			defer stop()
			writing.Go(func() {
				for i := 0; ctx.Err() == nil; i++ {
					s.Cluster.Do(ctx, http.MethodPatch, crd.Path+"/busy", fmt.Sprintf(`{"spec":{"legs":%d}}`, i))
					time.Sleep(100 * time.Millisecond)
				}
			})
			time.Sleep(c.delay)
			defaultToGrey(s, crd)

			s.Until("the watcher to get the default", func() bool {
				return watch.Ended() || slices.ContainsFunc(watch.Changes(), func(e api.Event) bool {
					return e.Type == "MODIFIED" && e.Name == "quiet" && e.Get("spec.color").Str == "grey"
				})
			})
			stop()
			s.Mend(away)
			s.AwaitSame(edge.API, crd.Path)
			s.AwaitSame(away.API, crd.Path)
			restores := s.Metric(edge.Admin, "metarelay_edge_restores_total") + s.Metric(away.Admin, "metarelay_edge_restores_total")
			if watch.Ended() || restores != 0 || strings.Contains(edge.Output()+away.Output(), "restore") {
				t.Errorf("the watch has ended: %t; the nodes count %v restores, or log one", watch.Ended(), restores)
			}
		})
	}
}

func TestNewDefaultBringsAnObjectIntoAFieldSelector(t *testing.T) {
	s, edge := newRelay(t)
	crd := s.CRD("mice")
	s.Create(crd.Path, "%s", crd.Object("quiet", ""))
	watch := follow(s, edge.API, crd.Path+"?fieldSelector=spec.color%3Dgrey")
	defaultToGrey(s, crd)
	s.ExpectEvents(watch, "ADDED quiet")
	s.Must(site.Expect(s.Metric(edge.Admin, "metarelay_edge_restores_total") == 0, "the node counts a restore"))
}
