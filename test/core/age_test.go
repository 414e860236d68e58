package core

import (
	"regexp"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

var staleWarning = regexp.MustCompile(`^299 - "metarelay is (?:offline|catching up with the cluster): this answer may be stale \((\S+) old\)"$`)

// statedAge is the age in an answer's Warning, if it has one.
func statedAge(s *site.Site, answer api.Answer) (age time.Duration, warned bool) {
	s.T.Helper()
	warning := answer.Header.Get("Warning")
	if warning == "" {
		return 0, false
	}
	parts := staleWarning.FindStringSubmatch(warning)
	if parts == nil {
		s.T.Fatalf("the warning is %q", warning)
	}
	age, err := time.ParseDuration(parts[1])
	s.Must(err)
	return age, true
}

// expectOneAge checks that the Warning, the status and the metric agree on a stale view, which is the only one in use.
func expectOneAge(s *site.Site, edge *relay.Edge, uri string) {
	s.T.Helper()
	began := time.Now()
	stated, warned := statedAge(s, s.Get(edge.API, uri))
	shown := time.Since(s.View(edge, uri).Get("currentAt").Time())
	measured := time.Duration(s.Metric(edge.Admin, "metarelay_edge_lag_seconds") * float64(time.Second))
	// Two of them are in whole seconds.
	if slack := time.Since(began) + 1500*time.Millisecond; !warned || (stated-shown).Abs() > slack || (stated-measured).Abs() > slack {
		s.T.Errorf("the age is %s in the Warning, %s in the status, and %s in the metric", stated, shown, measured)
	}
}

func TestAgeAgreesInWarningStatusAndMetricOffline(t *testing.T) {
	s, edge := newRelay(t)
	maps := s.Path("configmaps")
	s.ConfigMap("a")
	follow(s, edge.API, maps)
	if age, warned := statedAge(s, s.Get(edge.API, maps)); warned {
		t.Errorf("a live view is said to be %s old", age)
	}
	s.Cut(edge)
	cut := time.Now()
	s.Until("the metric to count the outage", func() bool { return s.Metric(edge.Admin, "metarelay_edge_lag_seconds") >= 4 })
	expectOneAge(s, edge, maps)

	s.Crash(edge.Process)
	outage := time.Since(cut)
	if age, _ := statedAge(s, s.Get(edge.API, maps)); age < outage-time.Second {
		t.Errorf("after a crash, %s into the outage, the answer is said to be %s old", outage, age)
	}
	expectOneAge(s, edge, maps)
}
