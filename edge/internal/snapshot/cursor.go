package snapshot

import (
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/store"
)

// ErrExpired means that a watcher must list again.
var ErrExpired = errors.New("the node no longer has the events after this version")

// ErrFellBehind is ErrExpired for a watcher that was too slow.
var ErrFellBehind = fmt.Errorf("%w: the client did not keep up", ErrExpired)

// Event is what a watcher is told. A bookmark has no object.
type Event struct {
	Type    watch.EventType
	Object  *store.Object
	Version uint64
}

// Watcher is whom a cursor tells.
type Watcher struct {
	Filter Filter
	// Bookmarks says that the client takes them.
	Bookmarks bool
	Send      func(Event) error
	// Announce hears of a catch-up before it is sent, if its events have versions from inside it.
	Announce func(Told)
}

// Cursor is a watcher's place in a view's log. It keeps nothing else alive, so a slow watcher costs no memory.
type Cursor struct {
	line *line
	// next is the number of the next step.
	next uint64
	// version is how far the watcher is. It is ahead of the view for a watch from the future.
	version uint64
	future  bool
	// inStep says that the watcher has a part of the next step.
	inStep bool
}

// Follow returns a cursor for all that comes after a published snapshot.
func (s *Snapshot) Follow() *Cursor {
	return &Cursor{line: s.line, next: s.log.end(), version: s.Version}
}

// Resume returns a cursor for all that comes after a version, which may lie in the future.
func (s *Snapshot) Resume(version uint64) (*Cursor, error) {
	i, err := s.log.locate(version)
	return &Cursor{line: s.line, next: s.log.first + uint64(i), version: version, future: version > s.Version}, err //nolint:gosec // an index
}

// Version is one from which the watcher could resume. Future says that the view has not reached it.
func (c *Cursor) Version() uint64 { return c.version }

// Future is described at Version.
func (c *Cursor) Future() bool { return c.future }

// BetweenSteps says that the watcher has had nothing beyond Version.
func (c *Cursor) BetweenSteps() bool { return !c.inStep }

// Drain sends what the log has for a watcher. The channel is closed when there may be more.
// After an error other than ErrExpired, a watch that is BetweenSteps can go on elsewhere from Version.
func (c *Cursor) Drain(to *Watcher) (<-chan struct{}, error) {
	w := *to
	w.Send = func(e Event) error {
		err := to.Send(e)
		c.inStep = c.inStep || err == nil
		return err
	}
	for {
		step, more, err := c.take()
		if step == nil {
			return more, err
		}
		if step.hides(c.version) {
			return nil, ErrUncovered
		}
		if step.follows(c.version) {
			if err := w.sendStep(step); err != nil {
				return nil, err
			}
		}
		c.next++
		c.inStep = false
		c.reach(step.To)
	}
}

func (c *Cursor) take() (*Step, <-chan struct{}, error) {
	s, end := c.line.latest()
	switch {
	case c.next < s.log.first && (!c.future || c.version < s.log.floor):
		return nil, nil, ErrFellBehind
	case c.next < s.log.first:
		c.next = s.log.first
		return c.take()
	case c.next < s.log.end():
		return s.log.steps[c.next-s.log.first], nil, nil
	}
	c.reach(s.Version)
	return nil, s.replaced, end
}

func (c *Cursor) reach(version uint64) {
	if version >= c.version {
		c.version, c.future = version, false
	}
}

// effect is what a change means to one watcher. Both are set where an object was deleted and made again.
type effect struct{ removed, added, modified bool }

func (w *Watcher) effectOf(c Change) (effect, error) {
	was, err := w.Filter.Has(c.Old)
	if err != nil {
		return effect{}, err
	}
	is, err := w.Filter.Has(c.New)
	same := was && is && c.Old.UID == c.New.UID
	return effect{removed: was && !same, added: is && !same, modified: same}, err
}

func (w *Watcher) sendStep(step *Step) error {
	if step.Kind == CatchUp {
		return w.sendCatchUp(step)
	}
	told := false
	err := w.each(step, func(c Change, e effect) error {
		told = told || e != effect{}
		if e.removed {
			if err := w.Send(Event{watch.Deleted, c.Old, step.To}); err != nil {
				return err
			}
		}
		return w.sendNew(c, e)
	})
	// Without this, the client would resume from an old version.
	if err == nil && told && step.Kind == Reread && w.Bookmarks {
		return w.Send(Event{Type: watch.Bookmark, Version: step.To})
	}
	return err
}

func (w *Watcher) sendNew(c Change, e effect) error {
	switch {
	case e.added:
		return w.Send(Event{watch.Added, c.New, c.New.Version})
	case e.modified:
		return w.Send(Event{watch.Modified, c.New, c.New.Version})
	}
	return nil
}

func (w *Watcher) each(step *Step, visit func(Change, effect) error) error {
	for _, c := range step.Changes {
		e, err := w.effectOf(c)
		if err == nil {
			err = visit(c, e)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
