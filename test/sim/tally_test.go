package sim

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// progressEvery is in seeds.
const progressEvery = 50

// tally adds up the seeds' outcomes.
type tally struct {
	t *testing.T

	mu       sync.Mutex
	seeds    int
	faults   map[string]int
	took     time.Duration
	activity promise.Activity
	// broken has the seeds that broke each rule.
	broken map[string][]uint64
}

func newTally(t *testing.T) *tally {
	return &tally{t: t, faults: map[string]int{}, broken: map[string][]uint64{}}
}

// add takes a seed's outcome, and tells of the first few seeds that break each rule.
func (all *tally) add(seed uint64, result outcome, dir string) error {
	const storiesPerRule = 5
	all.mu.Lock()
	defer all.mu.Unlock()
	all.seeds++
	all.took += result.Took
	all.activity.Add(result.Activity)
	for name, count := range result.Faults {
		all.faults[name] += count
	}
	if all.seeds%progressEvery == 0 {
		all.t.Logf("%d faults so far", all.injected())
	}
	for _, f := range result.Failures {
		all.broken[f.Rule] = append(all.broken[f.Rule], seed)
		if len(all.broken[f.Rule]) > storiesPerRule {
			continue
		}
		kept, err := keep(seed, dir)
		if err != nil {
			return err
		}
		all.t.Errorf("seed %d: %s\n%s\nThe whole history and the logs are in %s. To run it again:\n\tgo test -count=1 ./test/sim -seed=%[1]d -faults=%[5]d -faults-per-seed=%[5]d",
			seed, f.Rule, f.Story, kept, *perSeed)
	}
	return nil
}

// keep copies what explains a failure to a directory that outlasts the test.
func keep(seed uint64, dir string) (string, error) {
	kept, err := os.MkdirTemp("", fmt.Sprintf("metarelay-sim-seed-%d-", seed))
	if err != nil {
		return "", err
	}
	for _, name := range []string{historyFile, logFile} {
		content, err := os.ReadFile(filepath.Join(dir, name))
		if errors.Is(err, fs.ErrNotExist) { // a crash leaves no history
			continue
		}
		if err := errors.Join(err, os.WriteFile(filepath.Join(kept, name), content, 0o600)); err != nil {
			return "", err
		}
	}
	return kept, nil
}

func (all *tally) injected() (sum int) {
	for _, count := range all.faults {
		sum += count
	}
	return sum
}

func (all *tally) report() {
	t, a := all.t, all.activity
	t.Logf("%d faults in %d seeds and %s of virtual time: %v", all.injected(), all.seeds, all.took.Round(time.Second), a)
	for _, name := range slices.Sorted(maps.Keys(all.faults)) {
		t.Logf("%7d %s", all.faults[name], name)
	}
	for _, rule := range slices.Sorted(maps.Keys(all.broken)) {
		seeds := all.broken[rule]
		t.Logf("%s, in %d of the seeds: %v", rule, len(seeds), seeds[:min(len(seeds), 10)])
	}
	if !t.Failed() && (a.Reads < *faults || a.Events < *faults || a.Writes == 0) {
		t.Error("the clients did too little for the run to mean anything")
	}
}
