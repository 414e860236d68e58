package sim

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"
)

var (
	seed      = flag.Uint64("seed", 1, "the first seed")
	faults    = flag.Int("faults", 80, "how many faults to inject")
	perSeed   = flag.Int("faults-per-seed", 20, "how many of them each seed gets")
	keepGoing = flag.Bool("keep-going", false, "go on after a failure, and tell of each broken rule once")
	workers   = flag.Int("workers", runtime.GOMAXPROCS(0), "how many seeds run at once")
	workIn    = flag.String("work-in", "", "run one seed in this process, with its files in this directory")
)

func TestPromisesHoldInSimulation(t *testing.T) {
	if *workIn != "" {
		work(t, *seed, *faults, *workIn)
	}
	total := newTally(t)
	var seeds errgroup.Group
	seeds.SetLimit(*workers)
	for next, left := *seed, *faults; left > 0 && (*keepGoing || !t.Failed()); next, left = next+1, left-*perSeed {
		seeds.Go(func() error {
			dir, err := os.MkdirTemp(scratch(), "metarelay-sim-")
			if err != nil {
				return err
			}
			defer os.RemoveAll(dir)
			return total.add(next, runWorker(t.Context(), t.Name(), next, min(left, *perSeed), dir), dir)
		})
	}
	if err := seeds.Wait(); err != nil {
		t.Fatal(err)
	}
	total.report()
}

// scratch prefers memory, as syncs would take most of a run. An empty name is the system's directory.
func scratch() string {
	const shared, room = "/dev/shm", 1 << 30
	var space syscall.Statfs_t
	if syscall.Statfs(shared, &space) != nil || space.Bavail*uint64(space.Bsize) < room {
		return ""
	}
	return shared
}

// runWorker runs this test again, for one seed.
func runWorker(ctx context.Context, test string, seed uint64, faults int, dir string) (result outcome) {
	// The timeout is in real time. It ends a hang with the stacks of all goroutines.
	cmd := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+test+"$", "-test.timeout=5m", fmt.Sprint("-seed=", seed), fmt.Sprint("-faults=", faults), "-work-in="+dir)
	// One thread is fastest. Two give other interleavings.
	threads := 1
	if seed%5 == 0 {
		threads = 2
	}
	cmd.Env = append(os.Environ(), fmt.Sprint("GOMAXPROCS=", threads), "GOGC=400", "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	log, err := cmd.CombinedOutput()
	var text []byte
	if err == nil {
		text, err = os.ReadFile(filepath.Join(dir, outcomeFile))
	}
	if err == nil {
		err = json.Unmarshal(text, &result)
	}
	if err = errors.Join(err, os.WriteFile(filepath.Join(dir, logFile), log, 0o600)); err != nil {
		result.Failures = []failure{{"a program crashed, raced or hung", fmt.Sprintf("%v\n%.6000s", err, fromTheCrash(string(log)))}}
	}
	return result
}

func fromTheCrash(log string) string {
	for _, sign := range []string{"WARNING: DATA RACE", "fatal error:", "panic:"} {
		if at := strings.Index(log, sign); at >= 0 {
			return log[at:]
		}
	}
	return log
}
