package e2e

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

func TestChangeThatOverlappingViewsHoldCrossesOnce(t *testing.T) {
	const views, size = 20, 1000
	s, _, edge := newRelay(t)
	s.ConfigMap("a")
	var watches []*api.Watch
	for i := range views {
		watches = append(watches, s.Watch(edge.API, fmt.Sprintf("%s?labelSelector=!absent-%d", s.Path("configmaps"), i)))
		s.ExpectEvents(watches[i], "ADDED a")
	}
	s.AwaitMetric(edge.Admin, views, "metarelay_edge_views", "live")
	cost := s.UsualCost(edge, func(round int) {
		s.SetValue("a", site.Noise(fmt.Sprint(round), size))
		for _, w := range watches {
			s.Until("the change", func() bool { return len(w.Changes()) == round+2 })
		}
	})
	if cost > size*3/2 {
		t.Errorf("%d new bytes take %d", size, cost)
	}
}

func TestChangeDuringAnOutageCrossesOnceForOverlappingViews(t *testing.T) {
	const views, reconnect = 20, 15_000
	s, _, edge := newRelay(t)
	s.ConfigMap("a")
	watches := []*api.Watch{s.Watch(edge.API, s.Path("configmaps")+"?fieldSelector=metadata.name%3Da")}
	for i := range views - 1 {
		watches = append(watches, s.Watch(edge.API, fmt.Sprintf("%s?labelSelector=!absent-%d", s.Path("configmaps"), i)))
	}
	s.AwaitMetric(edge.Admin, views, "metarelay_edge_views", "live")
	changes := 1
	// The cloud replays the first, and sends the second by difference.
	for _, size := range []int{20_000, 100_000} {
		s.ExpectCostWithin(edge, int64(size+reconnect), func() {
			s.Cut(edge)
			s.SetValue("a", site.Noise(fmt.Sprint(changes), size))
			changes++
			s.Mend(edge)
			for _, w := range watches {
				s.Until("the change", func() bool { return len(w.Changes()) == changes })
			}
		})
	}
}

func TestNameWatchesResumeForAFewBytesEach(t *testing.T) {
	const names, handshake, each = 64, 6000, 50
	s, cloud, edge := newRelay(t)
	var all []string
	for i := range names {
		all = append(all, fmt.Sprint("name-", i))
		s.ConfigMap(all[i])
	}
	account := s.Account("agent")
	s.Allow(account.User, false, site.Rule("", "configmaps", site.ReadAll, all...))
	var w *api.Watch
	for _, name := range all {
		uri := s.Path("configmaps") + "?fieldSelector=metadata.name%3D" + name
		s.AwaitCode(edge.API.As(account.Token), uri, http.StatusOK)
		w = s.Watch(edge.API.As(account.Token), uri)
	}
	s.ExpectCostWithin(edge, handshake+names*each, func() {
		s.Cut(edge)
		s.Crash(cloud.Process)
		s.Mend(edge)
		s.AwaitMetric(edge.Admin, names, "metarelay_edge_views", "live")
	})
	last := all[names-1]
	s.SetValue(last, "new")
	s.ExpectEvents(w, "ADDED "+last, "MODIFIED "+last)
}

func TestStatusTellsWhereTheBytesWentAcrossARestart(t *testing.T) {
	const size = 100_000
	s, _, edge := newRelay(t)
	status := func(flags ...string) string {
		text, err := relay.Run(t.Context(), binaries.Edge, append([]string{"status", "--admin-listen=" + strings.TrimPrefix(edge.Admin.URL, "http://")}, flags...)...)
		s.Must(err)
		return text
	}
	s.ConfigMap("a")
	s.SetValue("a", site.Noise("a", size))
	reader, _ := s.Reader("agent", "configmaps")
	s.AwaitCode(edge.API.As(reader.Token), s.Path("configmaps"), http.StatusOK)
	// The node knows this token's user only after a read, when its channel is open already.
	write := func(text string) {
		s.Do(edge.API, http.MethodPatch, s.Path("configmaps/a"), fmt.Sprintf(`{"data":{"value":%q}}`, text))
	}
	write("")
	write("small")
	s.Get(edge.API, s.Path("configmaps"))
	write(site.Noise("b", size/5))
	s.Cut(edge)
	s.Must(edge.Stop())
	s.Start(edge.Process)

	month, crossed := gjson.Get(status("-o", "json"), "usage.month"), edge.Link.Bytes()
	if total := month.Get("bytes").Int(); total < crossed || total > crossed*5/4 {
		t.Errorf("it has counted %d B, and the link %d without headers", total, crossed)
	}
	if got := month.Get("byCaller.admin").Int(); got < size/10 {
		t.Errorf("the writer has %d B in %s", got, month)
	}
	for table, name := range map[string]string{"byView": s.Path("configmaps"), "byCaller": reader.User} {
		if got := month.Get(table).Map()[name].Int(); got < size*7/10 || !strings.Contains(status(), name) {
			t.Errorf("%s has %d B in %s\n%s", name, got, month, status())
		}
	}
}
