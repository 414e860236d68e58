//go:build core && linux

package core

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/metarelay/metarelay/test/internal/relay"
	"github.com/metarelay/metarelay/test/internal/site"
)

const (
	imageSize = 48 << 20
	// The file system commits its journal only when it is asked to, so the edge cannot count on the kernel.
	imageOptions = "loop,commit=600"
	// There is one cut at a random moment in each stretch. The last two come after the first minute.
	stretches, stretch = 8, 10 * time.Second
)

// written is a state that the ConfigMaps had, and when they ceased to have it.
type written struct {
	state state
	until time.Time
}

// powerCut is the disk as it was at one moment.
type powerCut struct {
	at    time.Time
	image string
}

func TestNodeServesAWholeRecentStateAfterAPowerCut(t *testing.T) {
	t.Parallel()
	// A busy database syncs whenever its log is full. A quiet one has to think of it.
	for name, writeEvery := range map[string]time.Duration{"busy": 100 * time.Millisecond, "quiet": time.Second} {
		t.Run(name, func(t *testing.T) { expectToSurvivePowerCuts(newSite(t), writeEvery) })
	}
}

func expectToSurvivePowerCuts(s *site.Site, writeEvery time.Duration) {
	edge := s.NewEdge(newCloud(s), "edge")
	image := newImage(s, edge)
	// The node has been running for long: its identity and its first view are on the disk.
	load := s.Bulk("configmaps", "load", 20, 6000)
	s.Start(edge.Process)
	s.Get(edge.API, load.URI)
	s.Must(edge.Stop())
	s.Start(edge.Process)
	follow(s, edge.API, load.URI)

	history, cuts := cutUnderLoad(s, edge, load, image, writeEvery)
	edge.Kill()
	for _, cut := range cuts {
		edge.Link.Cut()
		s.Must(os.Rename(cut.image, image))
		s.Start(edge.Process)
		expectWholeAndRecent(s, edge, load, history, cut)
		s.Mend(edge)
		s.AwaitSame(edge.API, load.URI)
		edge.Kill()
	}
	s.Until("the loop devices to be free", func() bool { return !hasLoopDevice(s) })
}

func newImage(s *site.Site, edge *relay.Edge) string {
	s.T.Helper()
	image := filepath.Join(s.Dir, "disk.img")
	s.Must(os.Mkdir(edge.DataDir, 0o700))
	s.Must(os.WriteFile(image, make([]byte, imageSize), 0o600))
	if _, err := relay.Run(s.T.Context(), "mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", image); err != nil {
		s.T.Skipf("SKIPPED: a file system in a file needs mkfs.ext4: %v", err)
	}
	mountDataDir(s, edge, imageOptions, image)
	return image
}

// cutUnderLoad changes, deletes and creates objects.
func cutUnderLoad(s *site.Site, edge *relay.Edge, load site.Bulk, image string, writeEvery time.Duration) ([]written, []powerCut) {
	s.T.Helper()
	random, began := newRandom(), time.Now()
	moments := make([]time.Duration, stretches)
	for i := range moments {
		moments[i] = time.Duration(i)*stretch + time.Duration(random.Int64N(int64(stretch)))
	}
	var history []written
	var cuts []powerCut
	current := stateOf(s.Get(s.Cluster, load.URI))
	for ticks := time.Tick(writeEvery); len(cuts) < len(moments); <-ticks {
		history = append(history, written{maps.Clone(current), time.Now()})
		i := random.IntN(load.Count)
		switch name := load.Name(i); {
		case current[name] == 0:
			current[name] = s.Create(load.Collection, "%s", load.Object(i)).Version()
		case random.IntN(5) == 0:
			s.Delete(load.Path(i))
			delete(current, name)
		default:
			current[name] = s.SetValue(name, site.Noise(fmt.Sprint(len(history)), load.Size)).Version()
		}
		if time.Since(began) > moments[len(cuts)] {
			// The edge commits this write within the next few milliseconds.
			time.Sleep(time.Duration(random.Int64N(int64(3 * time.Millisecond))))
			cuts = append(cuts, cutPower(s, edge, image))
		}
	}
	return append(history, written{current, time.Now()}), cuts
}

// cutPower copies what has reached the disk, and nothing that is still in the file system's memory. A copy
// takes time and a power cut does not, so the edge is paused, and the copy counts only if the disk stood still.
func cutPower(s *site.Site, edge *relay.Edge, image string) powerCut {
	s.T.Helper()
	edge.Signal(syscall.SIGSTOP)
	defer edge.Signal(syscall.SIGCONT)
	at := time.Now()
	var last []byte
	s.Until("the disk to stand still", func() bool {
		content, err := os.ReadFile(image)
		s.Must(err)
		same := bytes.Equal(content, last)
		last = content
		return same
	})
	cut := powerCut{at, fmt.Sprint(image, ".", at.UnixNano())}
	s.Must(os.WriteFile(cut.image, last, 0o600))
	return cut
}

func expectWholeAndRecent(s *site.Site, edge *relay.Edge, load site.Bulk, history []written, cut powerCut) {
	s.T.Helper()
	list := s.Get(edge.API, load.URI)
	for _, value := range list.Get("items.#.data.value").Array() {
		if len(value.Str) != load.Size {
			s.T.Fatalf("with seed %d, a value has %d bytes", *seed, len(value.Str))
		}
	}
	served := stateOf(list)
	var until time.Time
	for _, w := range history {
		if maps.Equal(w.state, served) {
			until = w.until
		}
	}
	if until.IsZero() {
		s.T.Fatalf("with seed %d, the node serves a state that the cluster never had: %v", *seed, served)
	}
	age := max(cut.at.Sub(until), 0)
	s.T.Logf("After a cut at %.1f s, the state is %.1f s old", cut.at.Sub(history[0].until).Seconds(), age.Seconds())
	if age > time.Minute {
		s.T.Errorf("with seed %d, that is over a minute", *seed)
	}
}

func hasLoopDevice(s *site.Site) bool {
	paths, err := filepath.Glob("/sys/block/loop*/loop/backing_file")
	s.Must(err)
	for _, path := range paths {
		if file, err := os.ReadFile(path); err == nil && strings.HasPrefix(string(file), s.Dir) {
			return true
		}
	}
	return false
}
