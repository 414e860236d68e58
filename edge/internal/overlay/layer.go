package overlay

import (
	"context"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/source"
	"github.com/metarelay/metarelay/internal/record"
)

// layer is one rule as a source.Source. It gives every list whole, as an apiserver may.
type layer struct {
	below    source.Source
	rule     rule
	history  *history
	versions *versions
}

// anyState turns "no older than a version of the node's own" into "any". The node's answers never go back.
func anyState(read *source.Read) *source.Read {
	own := *read
	if OwnVersion(own.Version) {
		own.Version = 0
	}
	return &own
}

// Get implements source.Source.
func (l *layer) Get(ctx context.Context, read *source.Read) (*source.Answer, error) {
	f := l.history.loaded(ctx)
	answer, err := l.below.Get(ctx, anyState(read))
	if err == nil {
		answer.Objects = l.over(answer.Objects, f)
	}
	return answer, err
}

// List implements source.Source.
func (l *layer) List(ctx context.Context, read *source.Read) (*source.Answer, error) {
	if read.Start != "" || read.Exact && OwnVersion(read.Version) {
		return nil, snapshot.ErrExpired
	}
	l.history.loaded(ctx)
	answer, err := l.below.List(ctx, anyState(read))
	if err == nil {
		answer.Objects = l.over(answer.Objects, l.history.latest())
	}
	return answer, err
}

func (l *layer) over(below *source.Objects, f *facts) *source.Objects {
	objects := *below
	if l.rule.moves() {
		objects.Version = l.versions.mark(below.Version, f)
	}
	objects.All = func(yield func(source.Item, error) bool) {
		for item, err := range below.All {
			var object []byte
			if err == nil {
				object, err = item.JSON()
			}
			if err == nil {
				item = l.itemOf(item, l.rule.apply(f, object), objects.Version)
			}
			if !yield(item, err) {
				return
			}
		}
	}
	return &objects
}

// itemOf returns the original unless a rule has changed it.
func (l *layer) itemOf(original source.Item, changed []byte, version uint64) source.Item {
	switch {
	case changed == nil:
		return original
	case l.rule.moves():
		return source.ItemOf(record.At(changed, version))
	}
	return source.ItemOf(changed)
}

// Watch implements source.Source. Below, it is a list and then a watch, since a rule that moves must know what the client has.
func (l *layer) Watch(ctx context.Context, read *source.Read) (*source.Answer, error) {
	w := &watcher{layer: l, bookmarks: read.Bookmarks, facts: l.history.loaded(ctx), version: read.Version, objects: map[string]tracked{}}
	state, err := w.firstState(ctx, read)
	if err != nil && !read.Initial && read.Version != 0 {
		expired := func(context.Context, source.Sink) error { return snapshot.ErrExpired }
		return &source.Answer{Resource: source.ResourceOf(read.Scope), Events: expired}, nil
	}
	if err != nil {
		return nil, err
	}
	if state.Objects != nil {
		w.version = state.Objects.Version
	}
	rest := *read
	rest.Version, rest.Latest, rest.Bookmarks = w.version, false, true
	answer, err := l.below.Watch(ctx, &rest)
	if err != nil {
		state.Close()
		return nil, err
	}
	answer.OnClose(state.Close)
	events := answer.Events
	answer.Events = func(ctx context.Context, to source.Sink) error {
		w.to = to
		if err := w.begin(state.Objects, read.Initial); err != nil {
			return err
		}
		state.Close()
		state.Objects = nil
		return w.run(ctx, events)
	}
	return answer, nil
}

// firstState returns the objects that a watch begins with or goes on from, if it needs any.
func (w *watcher) firstState(ctx context.Context, read *source.Read) (*source.Answer, error) {
	list := anyState(read)
	switch resumes := !read.Initial && read.Version != 0; {
	case resumes && !w.rule.moves():
		return &source.Answer{}, nil
	case resumes:
		at, known := w.versions.places.Get(read.Version)
		w.facts = w.history.at(at.generation)
		if !known || w.facts == nil {
			return nil, snapshot.ErrExpired
		}
		list.Version, list.Exact = at.version, true
	}
	return w.below.List(ctx, list)
}

func (w *watcher) begin(first *source.Objects, send bool) error {
	if first == nil {
		return nil
	}
	for item, err := range first.All {
		if err != nil {
			return err
		}
		event, err := w.take(source.Event{Type: watch.Added, Item: item})
		if err == nil && send {
			err = w.to.Send(event)
		}
		if err != nil {
			return err
		}
	}
	if !send || !w.bookmarks {
		return nil
	}
	return w.to.Send(source.Event{Type: watch.Bookmark, Version: w.place(), EndsState: true})
}
