package overlay

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
)

// maxCopied bounds what a watch keeps of objects that are in no view. If it needs one beyond that, its client must list again.
const maxCopied = 4 << 20

// tracked is an object that the client has, as the cluster has it.
type tracked struct {
	subject string
	version uint64
	// item is nil if there was no room for it. copied is what it takes of that room.
	item   *source.Item
	copied int
}

// watcher is one client's watch. It is the sink of the watch below.
type watcher struct {
	// Fixed once it runs.
	*layer
	to        source.Sink
	bookmarks bool

	// mu is held while the client is written to.
	mu sync.Mutex
	// The client has the cluster's objects at version, changed by facts.
	version uint64
	facts   *facts
	objects map[string]tracked
	copied  int
	// unflushed says that the watch below is between two flushes, where its version may be no place to resume. owed says that a bookmark is.
	unflushed, owed bool
}

// run follows the events below and, if the rule moves, the facts.
func (w *watcher) run(ctx context.Context, events func(context.Context, source.Sink) error) error {
	if !w.rule.moves() {
		return events(ctx, w)
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	failed := make(chan error, 1)
	go func() {
		failed <- w.followFacts(ctx)
		stop()
	}()
	err := events(ctx, w)
	stop()
	if failure := <-failed; failure != nil {
		return failure
	}
	return err
}

// Send implements source.Sink.
func (w *watcher) Send(e source.Event) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unflushed = true
	if e.Type != watch.Bookmark {
		changed, err := w.take(e)
		if err == nil {
			err = w.to.Send(changed)
		}
		if err != nil {
			return err
		}
	}
	w.version = max(w.version, e.Version)
	w.owed = w.owed || w.rule.moves() || e.Type == watch.Bookmark
	return nil
}

// take notes an event's object, and returns the event for the client.
func (w *watcher) take(e source.Event) (source.Event, error) {
	object, err := e.Item.JSON()
	if err != nil {
		return e, err
	}
	if !w.rule.moves() {
		e.Item = w.itemOf(e.Item, w.rule.apply(w.history.latest(), object), 0)
		return e, nil
	}
	changed := w.rule.apply(w.facts, object)
	// An object can read differently at one version.
	if repeated := w.track(e, object); repeated && changed == nil {
		changed = object
	}
	e.Item = w.itemOf(e.Item, changed, w.versions.next())
	return e, nil
}

// track says whether the client has had the object at this version.
func (w *watcher) track(e source.Event, object []byte) (repeated bool) {
	key, version := e.Item.Identify()
	old := w.objects[key]
	w.copied -= old.copied
	if e.Type == watch.Deleted {
		delete(w.objects, key)
		return false
	}
	next := tracked{subject: strings.Clone(w.rule.subject(object)), version: version}
	switch {
	case e.Item.InView():
		next.item = &e.Item
	case w.copied+len(object) <= maxCopied:
		next.item, next.copied = new(source.ItemOf(slices.Clone(object))), len(object)
	}
	w.objects[key] = next
	w.copied += next.copied
	return old.version == version
}

// Flush implements source.Sink.
func (w *watcher) Flush() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unflushed = false
	return w.flush()
}

// flush ends with a bookmark, since the version of an event does not tell which facts the client has. The caller holds mu.
func (w *watcher) flush() error {
	if w.owed && w.bookmarks {
		if err := w.to.Send(source.Event{Type: watch.Bookmark, Version: w.place()}); err != nil {
			return err
		}
	}
	w.owed = false
	return w.to.Flush()
}

// place returns the version from which the client can resume.
func (w *watcher) place() uint64 {
	if !w.rule.moves() {
		return w.version
	}
	return w.versions.mark(w.version, w.facts)
}

func (w *watcher) followFacts(ctx context.Context) error {
	for {
		latest := w.history.latest()
		if err := w.moveTo(latest); err != nil {
			return err
		}
		select {
		case <-latest.replaced:
		case <-ctx.Done():
			return nil
		}
	}
}

// moveTo sends the objects that read differently by other facts.
func (w *watcher) moveTo(next *facts) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	last := w.facts
	if next == last {
		return nil
	}
	w.facts, w.owed = next, true
	concerned := maps.Clone(w.objects)
	maps.DeleteFunc(concerned, func(_ string, t tracked) bool { return w.rule.stamp(last, t.subject) == w.rule.stamp(next, t.subject) })
	for _, key := range slices.Sorted(maps.Keys(concerned)) {
		if err := w.resend(concerned[key], last); err != nil {
			return err
		}
	}
	if w.unflushed {
		return nil
	}
	return w.flush()
}

func (w *watcher) resend(t tracked, last *facts) error {
	if t.item == nil {
		return snapshot.ErrExpired
	}
	object, err := t.item.JSON()
	if errors.Is(err, store.ErrGone) {
		return nil // its successor is on its way
	}
	if err != nil {
		return err
	}
	had, has := w.rule.apply(last, object), w.rule.apply(w.facts, object)
	if bytes.Equal(had, has) {
		return nil
	}
	if has == nil {
		has = object
	}
	return w.to.Send(source.Event{Type: watch.Modified, Item: source.ItemOf(record.At(has, w.versions.next()))})
}
