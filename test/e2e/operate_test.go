package e2e

import (
	"bytes"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
	"github.com/metarelay/metarelay/test/internal/tools"
)

func TestStatusShowsViewsAndSaysWhatToDoWhenTheLinkIsDown(t *testing.T) {
	s, cloud, edge := newRelay(t)
	status := func(flags ...string) (string, error) {
		return relay.Run(t.Context(), binaries.Edge, append([]string{"status", "--admin-listen=" + strings.TrimPrefix(edge.Admin.URL, "http://")}, flags...)...)
	}
	expect := func(pattern string) {
		t.Helper()
		s.Eventually("the status", func() error {
			text, err := status()
			return site.Expect(regexp.MustCompile(pattern).MatchString(text), "it does not match %s: %s%v", pattern, text, err)
		})
	}
	size := len(bytes.TrimSpace(s.ConfigMap("a").Body))
	s.Watch(edge.API, s.Path("configmaps"))
	expect(`(?s)Link: +up.*\n` + s.Path("configmaps") + ` +live +1 +1Ki +0s +1 `)
	text, err := status("-o", "json")
	if report := gjson.Parse(text); err != nil || !report.Get("link.up").Bool() || report.Get("views.0.bytes").Int() != int64(size) || report.Get("node").Str != edge.Name {
		t.Errorf("got %s, %v", text, err)
	}
	s.Cut(edge)
	s.Crash(edge.Process)
	expect(`(?s)Link: +down.*Last heard: +\d+s ago.*What to do: +Check.*configmaps +stale +1 `)
	s.Until("the lag to show", func() bool { return s.Metric(edge.Admin, "metarelay_edge_lag_seconds") >= 1 })
	_, err = cloud.Command(t.Context(), "node", "revoke", edge.Name)
	s.Must(err)
	edge.Link.Mend()
	expect(`(?s)was revoked.*What to do: .*token create --node ` + edge.Name)
	if s.Metric(cloud.Admin, "metarelay_cloud_refusals_total", "node-denied") == 0 {
		t.Error("the cloud did not count the refusal")
	}
	if answer := edge.Admin.With("Host", "rebound.example.com").Get(t.Context(), "/status"); answer.Code != http.StatusForbidden {
		t.Errorf("a web page gets %s", answer)
	}
	edge.Kill()
	if _, err := status(); err == nil || !strings.Contains(err.Error(), "no metarelay-edge answers at") {
		t.Errorf("without a running edge: %v", err)
	}
}

func TestLogLevelChangesWhileRunningAndProfilesAreOptIn(t *testing.T) {
	s, cloud, edge := newRelay(t, "--pprof", "-v=1")
	for i, admin := range []api.Client{cloud.Admin, edge.Admin} {
		if got := string(s.Get(admin, "/logging").Body) + string(s.Do(admin, http.MethodPut, "/logging", "4\n").Body); got != fmt.Sprint(i, "\n4\n") {
			t.Errorf("the levels are %q", got)
		}
	}
	s.Get(edge.API, s.Path("configmaps"))
	if !strings.Contains(edge.Output(), "Opening a view") {
		t.Error("the new level has no effect")
	}
	s.Get(edge.Admin, "/debug/pprof/heap")
	s.Get(edge.Admin, "/debug/pprof/profile?seconds=1")
	for _, absent := range []api.Answer{cloud.Admin.Get(t.Context(), "/debug/pprof/heap"), edge.Admin.Get(t.Context(), "/debug/pprof/cmdline")} {
		if absent.Code != http.StatusNotFound {
			t.Errorf("got %s", absent)
		}
	}
}

func TestPrintedConfigReadsBackAndEverySettingIsInTheManual(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile(filepath.Join(tools.Root(), "docs", "configuration.md"))
	if err != nil {
		t.Fatal(err)
	}
	for program, flags := range map[string][]string{
		binaries.Cloud: {"--namespaces=a,b", "--controllers=*,-views", "--kubeconfig=null", "--kube-api-qps=0.5"},
		binaries.Edge:  {"--cloud=[::1]:1,b", "--view=/api/v1/pods?labelSelector=a in (b,c)", "--node-name=007", "--disk-budget=1G", "--pprof"},
	} {
		run := func(args ...string) string {
			text, err := relay.Run(t.Context(), program, args...)
			if err != nil {
				t.Fatal(err)
			}
			return text
		}
		printed, file := run(append(flags, "--print-config")...), filepath.Join(t.TempDir(), "config.yaml")
		if err := os.WriteFile(file, []byte(printed), 0o600); err != nil {
			t.Fatal(err)
		}
		if again := run("--config", file, "--print-config"); again != printed || printed == run("--print-config") {
			t.Errorf("%s printed\n%s\nand from that\n%s", program, printed, again)
		}

		name := filepath.Base(program)
		_, section, _ := strings.Cut(string(manual), "\n## "+name+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		var documented []string
		for _, row := range regexp.MustCompile("(?m)^\\| `--([a-z-]+)` \\| `(.*?)` \\|").FindAllStringSubmatch(section, -1) {
			documented = append(documented, row[1]+": "+row[2]+"\n")
		}
		if defaults := slices.Sorted(strings.Lines(run("--print-config"))); !slices.Equal(slices.Sorted(slices.Values(documented)), defaults) {
			t.Errorf("the manual has %q, and %s has %q", documented, name, defaults)
		}
		if !strings.HasPrefix(run("version"), name+" ") || run("version") != run("--version") || !strings.Contains(run("completion", "bash"), "__start_"+name) {
			t.Errorf("%s lacks its version or its completion", name)
		}
	}
	if printed, err := relay.Run(t.Context(), binaries.Edge, "--token=hunter2", "--print-config"); err != nil || strings.Contains(printed, "hunter2") {
		t.Errorf("got %s, %v", printed, err)
	}
}

func TestOneStartNamesEveryMistakeInFileAndFlags(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "config.yaml")
	if err := os.WriteFile(file, []byte("lisen: x\ndrain-time: soon\nnamespaces: [Shop]\nlisten: '10010'\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := relay.Run(t.Context(), binaries.Cloud, "--config="+file, "--resources=Pods", "--controllers=*,-wiews", "--leader-elect-renew-deadline=1m")
	for _, want := range []string{`"lisen": no such`, `"drain-time": expected`, `--namespaces: "Shop"`, `--listen: "10010"`, `--resources: "Pods"`, `--controllers: "-wiews"`, "must be longer than"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v does not say %q", err, want)
		}
	}
}
