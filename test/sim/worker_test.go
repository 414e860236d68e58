package sim

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// The files that a worker leaves in its directory.
const (
	outcomeFile = "outcome.json"
	historyFile = "history.txt"
	logFile     = "log.txt"
)

// outcome is what a worker tells of its seed.
type outcome struct {
	Faults   map[string]int
	Took     time.Duration
	Activity promise.Activity
	Failures []failure
}

// failure has a Rule by which the failures of many seeds are grouped.
type failure struct{ Rule, Story string }

// work runs one seed and ends the process, since a bubble would wait for every goroutine of client-go to end.
func work(t *testing.T, seed uint64, faults int, dir string) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t.Context(), seed, dir)
		history := w.run(faults)
		result := outcome{Faults: w.injected, Took: w.Now(), Activity: history.Activity()}
		for _, violation := range promise.Check(history) {
			var story strings.Builder
			fmt.Fprintf(&story, "The plan is %+v\n", w.plan)
			history.Explain(&story, violation)
			result.Failures = append(result.Failures, failure{violation.Promise + ": " + violation.Rule, story.String()})
		}
		if len(result.Failures) > 0 {
			var all bytes.Buffer
			history.Dump(&all)
			must(os.WriteFile(filepath.Join(dir, historyFile), all.Bytes(), 0o600))
		}
		text, err := json.Marshal(result)
		must(err)
		must(os.WriteFile(filepath.Join(dir, outcomeFile), text, 0o600))
		os.Exit(0)
	})
}
