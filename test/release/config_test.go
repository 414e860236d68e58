//go:build release

package release

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"
	"sigs.k8s.io/yaml"
)

// unusualFlags give a program a setting of each type that is not its default.
var unusualFlags = map[string][]string{
	"metarelay-cloud": {"--namespaces=a,b", "--controllers=*,-views", "--kube-api-qps=0.5", "--kube-api-burst=7", "--drain-time=90s", "--system-namespace=007", "--pprof", "--v=3"},
	"metarelay-edge":  {"--cloud=[::1]:1,localhost", "--view=/api/v1/pods?labelSelector=a in (b,c)", "--node-name=007", "--disk-budget=1G", "--max-views=7", "--resync-period=90s", "--pprof"},
}

// settingFacts has the value of each key in a YAML file. Keys within keys are joined by dots.
func settingFacts(t *testing.T, file string) facts {
	t.Helper()
	asJSON, err := yaml.YAMLToJSON([]byte(file))
	must(t, err)
	found := facts{}
	var walk func(prefix string, mapping gjson.Result)
	walk = func(prefix string, mapping gjson.Result) {
		for key, value := range mapping.Map() {
			if value.IsObject() && len(value.Map()) > 0 {
				walk(prefix+key+".", value)
			} else {
				found.Insert(prefix + key + " is " + value.Raw)
			}
		}
	}
	walk("", gjson.ParseBytes(asJSON))
	return found
}

func TestConfigurationKeysKeepTheirNamesAndDefaults(t *testing.T) {
	eachProgram(t, func(t *testing.T, before, after string) {
		expectKept(t, settingFacts(t, output(t, before, "--print-config")), settingFacts(t, output(t, after, "--print-config")))
	})
}

func TestReleasedConfigurationFileMeansTheSame(t *testing.T) {
	eachProgram(t, func(t *testing.T, before, after string) {
		printed := output(t, before, append([]string{"--print-config"}, unusualFlags[filepath.Base(before)]...)...)
		file := filepath.Join(t.TempDir(), "config.yaml")
		must(t, os.WriteFile(file, []byte(printed), 0o600))
		expectKept(t, settingFacts(t, printed), settingFacts(t, output(t, after, "--config="+file, "--print-config")))
	})
}

func TestConfigurationCheckFindsWhatIsRemovedOrChanged(t *testing.T) {
	t.Parallel()
	before := output(t, released[0].Edge, "--print-config")
	after := strings.Replace(output(t, released[0].Edge, "--print-config", "--max-views=7"), "disk-budget:", "disk-limit:", 1)
	expectLost(t, settingFacts(t, before), settingFacts(t, after), `disk-budget is "512Mi"`, "max-views is 1024")
}
