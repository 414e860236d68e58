//go:build packaging

package packaging

import (
	"context"
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/process"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

func TestDashboardAndAlertsQueryWhatPrometheusScrapes(t *testing.T) {
	t.Parallel()
	s := site.New(t, nil, build(t))
	cloud := s.Cloud()
	edge := s.Edge(cloud, "edge")
	expectRelay(s, edge)

	path, err := tools.Find(t.Context(), "prometheus", t.Logf)
	s.Must(err)
	config, address, alerts := filepath.Join(s.Dir, "prometheus.yaml"), process.FreeAddress(), filepath.Join(tools.Root(), "deploy", "alerts.yaml")
	s.Must(os.WriteFile(config, fmt.Appendf(nil, `{global: {scrape_interval: 1s, evaluation_interval: 1s}, rule_files: [%q],
  scrape_configs: [{job_name: metarelay, static_configs: [{targets: [%q, %q]}]}]}`,
		alerts, strings.TrimPrefix(cloud.Admin.URL, "http://"), strings.TrimPrefix(edge.Admin.URL, "http://")), 0o600))
	prometheus := api.New("http://"+address, "")
	server := &process.Process{
		Path: path, Log: filepath.Join(s.Dir, "prometheus.log"), Ready: func(ctx context.Context) error { return prometheus.Get(ctx, "/-/ready").Err() },
		Args: []string{"--config.file=" + config, "--web.listen-address=" + address, "--storage.tsdb.path=" + filepath.Join(s.Dir, "tsdb")},
	}
	s.Watchover(server)
	s.Start(server)
	query := func(expression string) gjson.Result {
		return s.Get(prometheus, "/api/v1/query?query="+url.QueryEscape(strings.ReplaceAll(expression, "$__rate_interval", "1m"))).Get("data.result")
	}
	awaitSeries := func(expression string) {
		t.Helper()
		s.Until("a result for "+expression, func() bool { return query(expression).Get("#").Int() > 0 })
	}

	dashboard, err := os.ReadFile(filepath.Join(tools.Root(), "deploy", "dashboard.json"))
	s.Must(err)
	panels := gjson.GetBytes(dashboard, "panels.#.targets.#.expr|@flatten").Array()
	rules := s.Get(prometheus, "/api/v1/rules").Get("data.groups.#.rules.#.query|@flatten").Array()
	if !json.Valid(dashboard) || len(panels) < 10 || len(rules) < 10 {
		t.Fatalf("found %d queries of panels, and %d of rules", len(panels), len(rules))
	}
	for _, panel := range panels {
		awaitSeries(panel.Str)
	}
	// This metric has series only while something is wrong, which is brought about below.
	const unsynced = "metarelay_cloud_unsynced_informers"
	// A rule has no result while all is well, so its parts are looked for.
	for _, rule := range rules {
		for _, series := range regexp.MustCompile(`metarelay_\w+(\{.*?\})?`).FindAllString(rule.Str, -1) {
			if series != unsynced {
				awaitSeries(series)
			}
		}
		s.Until("no cause for "+rule.Str, func() bool { return query(rule.Str).Get("#").Int() == 0 })
	}
	s.Cut(edge)
	awaitSeries(`ALERTS{alertname="MetarelayLinkDown"}`)
	s.Plane.APIServer.Kill()
	awaitSeries(`ALERTS{alertname="MetarelayResourceNotFollowed",cause="unreachable"}`)
}
