package snapshot

import (
	"cmp"
	"errors"
	"slices"
	"sort"
	"time"

	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	// A log has at most this many steps, and names at most this many bytes of replaced bodies.
	maxSteps    = 32768
	maxReplaced = 64 << 20
	// Open watchers need time to get to a step. Events stay for a moment whatever their size, and a
	// while within those two bounds. A catch-up stays for longer, whatever its size.
	keptAnyway, keptWithinBounds, catchUpKept = time.Second, 5 * time.Second, 30 * time.Second
	// For that while a log may take so many times its share of memory, and leastBurst besides.
	burstShares, leastBurst = 64, 16 << 10
	// maxGaps bounds what is stored of a quiet history.
	maxGaps = 8

	stepOverhead, changeOverhead = 112, 16
)

// ErrUncovered means that the node does not know what followed a version, though the apiserver may.
var ErrUncovered = errors.New("the node does not have the events after this version")

// Kind is what a Step is made of.
type Kind int

const (
	// Events are the cluster's own events of one version. Usually that is one.
	Events Kind = iota
	// LateEvents are events of a version that the view had reached without them.
	LateEvents
	// CatchUp is the net effect of events that the node never saw.
	CatchUp
	// Reread has objects that read differently under their old versions. The view stays at its own.
	Reread
)

// Step leads a view to the version To. It is immutable once it is in a log.
type Step struct {
	Kind Kind
	// From is set for a CatchUp.
	From, To uint64
	Changes  []Change

	madeAt time.Time
}

// NewCatchUp puts changes in the order of their versions.
func NewCatchUp(from, to uint64, changes []Change) *Step {
	return &Step{Kind: CatchUp, From: from, To: to, Changes: byVersion(changes)}
}

// NewReread does too.
func NewReread(at uint64, changes []Change) *Step {
	return &Step{Kind: Reread, To: at, Changes: byVersion(changes)}
}

func byVersion(changes []Change) []Change {
	version := func(c Change) uint64 {
		if c.New == nil {
			return 0
		}
		return c.New.Version
	}
	slices.SortFunc(changes, func(a, b Change) int {
		return cmp.Or(cmp.Compare(version(a), version(b)), cmp.Compare(a.Key(), b.Key()))
	})
	return changes
}

func (s *Step) hides(version uint64) bool {
	return s.Kind == CatchUp && s.From < version && version < s.To
}

// follows says whether a watcher at a version may lack the step.
func (s *Step) follows(version uint64) bool {
	return s.To > version || (s.Kind == LateEvents || s.Kind == Reread) && s.To == version
}

func (s *Step) size() (memory, replaced int64) {
	memory = stepOverhead
	for _, c := range s.Changes {
		memory += changeOverhead + c.Old.Memory()
		if c.Old != nil {
			replaced += int64(c.Old.Size)
		}
	}
	return memory, replaced
}

// log has every step after floor. Steps are numbered from first.
type log struct {
	floor, first     uint64
	steps            []*Step
	memory, replaced int64
}

func logOf(quiet store.Quiet) log {
	l := log{floor: quiet.Since}
	for _, gap := range quiet.Gaps {
		l.add(NewCatchUp(gap.From, gap.To, nil))
	}
	return l
}

func (l *log) add(s *Step) {
	s.madeAt = time.Now()
	// Earlier snapshots share the array, and never look beyond their own length.
	l.steps = append(l.steps, s)
	memory, replaced := s.size()
	l.memory += memory
	l.replaced += replaced
}

func (l *log) end() uint64 { return l.first + uint64(len(l.steps)) }

// locate returns the index of the first step that a watcher at a version may lack.
func (l *log) locate(version uint64) (int, error) {
	i := sort.Search(len(l.steps), func(i int) bool { return l.steps[i].follows(version) })
	if version < l.floor || i < len(l.steps) && l.steps[i].hides(version) {
		return 0, ErrUncovered
	}
	return i, nil
}

// LogMemory is what the log takes.
func (s *Snapshot) LogMemory() int64 { return s.log.memory }

// Trim shortens the log of a snapshot that nobody else has seen yet, if it takes more than so much memory.
func (s *Snapshot) Trim(memory int64) {
	l := &s.log
	if l.memory <= memory && l.replaced <= maxReplaced && len(l.steps) <= maxSteps {
		return
	}
	first := l.first
	for len(l.steps) > 0 && l.dropsFirst(memory) {
		memory, replaced := l.steps[0].size()
		l.floor, l.first, l.steps = l.steps[0].To, l.first+1, l.steps[1:]
		l.memory -= memory
		l.replaced -= replaced
	}
	if l.first != first {
		l.steps = slices.Clone(l.steps)
	}
}

// dropsFirst cuts a quarter more than it must, which spares the next steps a copy.
func (l *log) dropsFirst(memory int64) bool {
	first := l.steps[0]
	switch age := time.Since(first.madeAt); {
	case age < keptAnyway || age < catchUpKept && (first.Kind == CatchUp || first.Kind == Reread) && len(first.Changes) > 0:
		return false
	case l.replaced > maxReplaced*3/4 || len(l.steps) > maxSteps*3/4:
		return true
	default:
		return age >= keptWithinBounds && l.memory > memory*3/4 || l.memory > burstShares*memory+leastBurst
	}
}

// Resumes says whether the log has all that followed a version. That may lie in the future.
func (s *Snapshot) Resumes(version uint64) bool {
	_, err := s.log.locate(version)
	return err == nil
}

// Undo returns what turns the objects into those of an earlier version, if the log leads back to it.
func (s *Snapshot) Undo(version uint64) (Overlay, bool) {
	i, err := s.log.locate(version)
	if err != nil || version > s.Version {
		return nil, false
	}
	earlier := Overlay{}
	for _, step := range slices.Backward(s.log.steps[i:]) {
		if step.To == version {
			break
		}
		for _, c := range slices.Backward(step.Changes) {
			earlier[c.Key()] = c.Old
		}
	}
	return earlier, true
}

// Quiet returns the end of the history in which nothing changed inside a filter.
func (s *Snapshot) Quiet(inside Filter) store.Quiet {
	touches := func(c Change) bool {
		was, failed := inside.Has(c.Old)
		is, err := inside.Has(c.New)
		return was || is || failed != nil || err != nil
	}
	quiet := store.Quiet{Since: s.log.floor}
	for _, step := range slices.Backward(s.log.steps) {
		if slices.ContainsFunc(step.Changes, touches) {
			quiet.Since = step.To
			break
		}
		switch {
		case step.Kind != CatchUp:
		case len(quiet.Gaps) == maxGaps:
			quiet.Gaps[maxGaps-1].From = step.From
		default:
			quiet.Gaps = append(quiet.Gaps, store.Gap{From: step.From, To: step.To})
		}
	}
	slices.Reverse(quiet.Gaps)
	return quiet
}

// Removed says whether the log has the removal of the object with a UID.
func (s *Snapshot) Removed(uid string) bool {
	return slices.ContainsFunc(s.log.steps, func(step *Step) bool {
		return slices.ContainsFunc(step.Changes, func(c Change) bool {
			return c.Old != nil && c.Old.UID == uid && (c.New == nil || c.New.UID != uid)
		})
	})
}
