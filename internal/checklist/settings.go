package checklist

import (
	"fmt"
	"strings"
)

// Setting is a flag's value in a running program, and in the settings that are checked.
type Setting struct{ Flag, Running, Checked string }

// Differences names the settings that the running program has otherwise, and is empty if there is none.
func Differences(settings []Setting) string {
	var all []string
	for _, s := range settings {
		if s.Running != s.Checked {
			all = append(all, fmt.Sprintf("%s %q, not %q", s.Flag, s.Running, s.Checked))
		}
	}
	return strings.Join(all, "; ")
}
