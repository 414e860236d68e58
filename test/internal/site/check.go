package site

import (
	"os/exec"
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/test/internal/process"
)

// ExpectCheck runs a program's check with that program's own flags, and more. Each wanted finding is "CHECK VERDICT" and then a part of
// its detail. The check must have no other failure or warning, and exit accordingly.
func (s *Site) ExpectCheck(p *process.Process, flags []string, want ...string) {
	s.T.Helper()
	output, err := exec.CommandContext(s.T.Context(), p.Path, slices.Concat([]string{"check", "-o=json"}, p.Args, flags)...).Output()
	failed := false
	var met []string
	for _, finding := range gjson.GetBytes(output, "findings").Array() {
		verdict := finding.Get("verdict").Str
		at := slices.IndexFunc(want, func(wanted string) bool {
			words := strings.SplitN(wanted+" ", " ", 3)
			return words[0] == finding.Get("check").Str && words[1] == verdict && strings.Contains(finding.Get("detail").Str, strings.TrimSpace(words[2]))
		})
		if at >= 0 {
			met = append(met, want[at])
		}
		failed = failed || verdict == "failed"
		if bad := verdict == "failed" || verdict == "warning"; bad && (at < 0 || finding.Get("remedy").Str == "") {
			s.T.Errorf("unexpected, or without a remedy: %s", finding)
		}
	}
	if unmet := slices.DeleteFunc(want, func(wanted string) bool { return slices.Contains(met, wanted) }); len(unmet) > 0 || failed != (err != nil) {
		s.T.Errorf("the check ends with %v, and lacks %q:\n%s", err, unmet, output)
	}
}
