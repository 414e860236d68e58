//go:build release

package release

import (
	"regexp"
	"strings"
	"testing"
)

var (
	metricType = regexp.MustCompile(`(?m)^# TYPE (\S+) (\S+)$`)
	// metricSample has the name and the labels.
	metricSample = regexp.MustCompile(`(?m)^([\w:]+)\{(.*)\} `)
	metricLabel  = regexp.MustCompile(`(\w+)="(?:[^"\\]|\\.)*"`)
)

// metricFacts has the types and the label names in Prometheus' text format.
func metricFacts(page string) facts {
	found := facts{}
	for _, match := range metricType.FindAllStringSubmatch(page, -1) {
		found.Insert(match[1] + " is a " + match[2])
	}
	for _, sample := range metricSample.FindAllStringSubmatch(page, -1) {
		for _, label := range metricLabel.FindAllStringSubmatch(sample[2], -1) {
			found.Insert(sample[1] + " has the label " + label[1])
		}
	}
	return found
}

func TestMetricCheckFindsWhatIsRemovedOrChanged(t *testing.T) {
	t.Parallel()
	const before = `# TYPE gone gauge
gone 1
# TYPE retyped counter
retyped 1
# TYPE views gauge
views{kept="a=\"b\"",state="live"} 1
`
	after := strings.NewReplacer("gone", "added", "counter", "gauge", "state", "phase", "} 1", "} 2").Replace(before)
	expectLost(t, metricFacts(before), metricFacts(after), "gone is a gauge", "retyped is a counter", "views has the label state")
}
