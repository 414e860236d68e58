package view

import (
	"cmp"
	"errors"
	"slices"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/internal/record"
)

var (
	// ErrExpired means that a watcher must list again.
	ErrExpired = errors.New("the node no longer has the events after this version")
	// ErrUncovered means that the node does not know what followed a version, though the apiserver may.
	ErrUncovered = errors.New("the node does not have the events after this version")
	// ErrClosed means that the resource is gone, and the watcher has had all its events.
	ErrClosed = errors.New("the resource is gone")
)

// entriesAtOnce bounds what a watcher that stops reading keeps alive.
const entriesAtOnce = 128

// Event is what a watcher is told. A bookmark has no record.
type Event struct {
	Type    watch.EventType
	Record  *record.Record
	Version uint64
}

// Cursor is a watcher's place in a view's history.
type Cursor struct {
	reader *Reader
	// next is the number of the next entry. It is guarded by the manager's mutex.
	next uint64
	// version is how far the watcher is. It is ahead of the view for a watch from the future.
	version uint64
}

// Version is a version from which the watcher could resume, once it has passed on all events so far.
func (c *Cursor) Version() uint64 { return c.version }

// Next returns the events that are ready. If there are none, more is closed when there may be.
func (c *Cursor) Next() (events []Event, more <-chan struct{}, err error) {
	for len(events) == 0 && more == nil && err == nil {
		from := c.version
		var entries []*entry
		entries, more, err = c.take()
		for _, e := range entries {
			if e.to > from {
				events = c.appendEvents(events, e)
			}
		}
	}
	return events, more, err
}

func (c *Cursor) take() ([]*entry, <-chan struct{}, error) {
	m, content := c.reader.view.manager, c.reader.content
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.next < content.first {
		m.metrics.expired.Inc()
		return nil, nil, ErrExpired
	}
	waiting := content.history[c.next-content.first:]
	if len(waiting) == 0 {
		c.version = max(c.version, content.version)
		return nil, content.grown, content.end
	}
	entries := slices.Clone(waiting[:min(len(waiting), entriesAtOnce)])
	for _, e := range entries {
		e.told = e.told || len(e.changes) > 0
		if err := e.resumable(c.version); err != nil {
			return nil, nil, err
		}
	}
	c.next += uint64(len(entries))
	c.version = max(c.version, entries[len(entries)-1].to)
	return entries, nil, nil
}

func (c *Cursor) appendEvents(events []Event, e *entry) []Event {
	start := len(events)
	for _, change := range e.changes {
		was, is := change.Old.In(c.reader.matcher), change.New.In(c.reader.matcher)
		// In a batch, another UID means that the object was deleted and made again.
		same := was && is && change.Old.UID == change.New.UID
		if was && !same {
			version := change.Version
			if e.batch {
				version = e.from
			}
			events = append(events, Event{watch.Deleted, change.Old, version})
		}
		if same {
			events = append(events, Event{watch.Modified, change.New, change.Version})
		} else if is {
			events = append(events, Event{watch.Added, change.New, change.Version})
		}
	}
	if e.batch && len(e.changes) > 0 {
		slices.SortStableFunc(events[start:], func(a, b Event) int { return cmp.Compare(a.Version, b.Version) })
		events = append(events, Event{Type: watch.Bookmark, Version: e.to})
	}
	return events
}

// Close frees the history that the cursor holds on to.
func (c *Cursor) Close() {
	m := c.reader.view.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(c.reader.content.cursors, c)
	c.reader.content.trim()
}
