//go:build release

package release

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/tools"
)

// samples are JSON values for each type of a schema, which differ from any default.
var samples = map[string][]string{
	"string": {`"sample"`}, "integer": {"31234"}, "boolean": {"true", "false"}, "array": {`["sample"]`}, "object": {`{"sample":"sample"}`},
}

func chartOf(b build) string { return filepath.Join(b.source, "deploy", "chart") }

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(text)
}

// sampleValues returns PATH=JSON for each value in a chart's schema, and each sample of its types.
func sampleValues(t *testing.T, chart string) (values []string) {
	var walk func(prefix string, schema gjson.Result)
	walk = func(prefix string, schema gjson.Result) {
		for name, property := range schema.Get("properties").Map() {
			if property.Get("properties").Exists() {
				walk(prefix+name+".", property)
				continue
			}
			for _, kind := range property.Get("type").Array() {
				for _, sample := range samples[kind.Str] {
					values = append(values, prefix+name+"="+sample)
				}
			}
		}
	}
	walk("", gjson.Parse(readFile(t, chart, "values.schema.json")))
	return values
}

// chartFacts has a chart's defaults, and says of each value whether it is accepted and has an effect.
func chartFacts(t *testing.T, chart string, values []string) facts {
	helm, err := tools.Find(t.Context(), "helm", t.Logf)
	must(t, err)
	everything := []string{"template", "metarelay", chart, "--set-json=edge.enabled=true", `--set-json=edge.cloud=["localhost"]`}
	usual := output(t, helm, everything...)
	found := settingFacts(t, readFile(t, chart, "values.yaml"))
	for _, value := range values {
		manifests, err := relay.Run(t.Context(), helm, append(everything, "--set-json="+value)...)
		if err != nil {
			t.Logf("%s is refused: %v", value, err)
			continue
		}
		found.Insert(value + " is accepted")
		if manifests != usual {
			found.Insert(value + " changes the manifests")
		}
	}
	return found
}

func TestChartValuesKeepTheirNamesDefaultsAndEffect(t *testing.T) {
	eachRelease(t, func(t *testing.T, release build) {
		values := sampleValues(t, chartOf(release))
		expectKept(t, chartFacts(t, chartOf(release), values), chartFacts(t, chartOf(today), values))
	})
}

func TestChartCheckFindsWhatIsRefusedIgnoredOrChanged(t *testing.T) {
	t.Parallel()
	before, after := chartOf(released[0]), t.TempDir()
	must(t, os.CopyFS(after, os.DirFS(before)))
	edit := func(file, from, to string) {
		must(t, os.WriteFile(filepath.Join(after, file), []byte(strings.Replace(readFile(t, after, file), from, to, 1)), 0o600))
	}
	edit("values.yaml", "port: 10010", "port: 443")
	edit("values.schema.json", `"tag": {"type": "string"}`, `"tag": {"const": ""}`)
	edit("templates/cloud.yaml", "{{ .Values.cloud.replicas }}", "2")
	var values []string
	for _, value := range sampleValues(t, before) {
		if strings.HasPrefix(value, "image.tag=") || strings.HasPrefix(value, "cloud.replicas=") {
			values = append(values, value)
		}
	}
	expectLost(t, chartFacts(t, before, values), chartFacts(t, after, values),
		"cloud.service.port is 10010", `image.tag="sample" is accepted`, `image.tag="sample" changes the manifests`, "cloud.replicas=31234 changes the manifests")
}
