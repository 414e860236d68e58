package dynamiccontroller

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// eventWait is how long a handler waits for the events of objects that a list has shown to have changed.
const eventWait = 20 * time.Second

// gap is a body that a handler lacks.
type gap struct {
	entry *entry
	form  form
}

// fetch lists the bodies that some orders lack: those of one scope, or else all.
//
// A listed object is taken only at the version that its entry has. One that has changed or gone since has an
// event on its way, which brings the new body because its scope is wanted by then. So no state mixes two versions.
func (h *CommonResourceEventHandler) fetch(ctx context.Context, batch []*order) error {
	var gaps []gap
	var listing collection.Listing
	var bytes int64
	for _, o := range batch {
		if err := h.await(ctx, func() bool {
			for _, e := range h.objects.selected(o.want.selector, o.matcher) {
				bytes += int64(e.sizes[wholeObjects])
				if !e.has(o.want.form) {
					gaps = append(gaps, gap{e, o.want.form})
				}
			}
			listing.NotOlderThan = h.version
			return true
		}); err != nil {
			return err
		}
	}
	if len(gaps) == 0 {
		return nil
	}
	if len(batch) == 1 {
		listing.Within = batch[0].want.selector
	} else {
		bytes = h.objects.bytes.Load()
	}
	if bytes > collection.PageBytes {
		listing.NotOlderThan = 0
	}
	h.metrics.fills.Inc()
	if _, err := h.slot.collection.List(ctx, h.shape.resource, listing, func(r *record.Record) error {
		return h.do(func() { h.takeBody(r) })
	}); err != nil {
		return err
	}
	return h.awaitClosed(ctx, gaps)
}

func (h *CommonResourceEventHandler) awaitClosed(ctx context.Context, gaps []gap) error {
	limited, cancel := context.WithTimeout(ctx, eventWait)
	defer cancel()
	err := h.await(limited, func() bool {
		for len(gaps) > 0 && (gaps[0].entry.has(gaps[0].form) || h.objects.byKey[gaps[0].entry.key] != gaps[0].entry) {
			gaps = gaps[1:]
		}
		return len(gaps) == 0
	})
	if errors.Is(err, context.DeadlineExceeded) {
		h.informer.Abandon("a list differs from what the watch has shown")
		return errPaused
	}
	return err
}

func (h *CommonResourceEventHandler) takeBody(r *record.Record) {
	switch e := h.objects.byKey[r.Key]; {
	case e == nil || e.version != r.Version || e.split() != nil:
	case e.digest == r.Digest:
		e.keep(r.JSON, h.slot.wants.admit(e))
	case h.slot.wants.of(e) != formSet{}:
		h.reread(e, h.entryOf(r))
	}
}

var errReread = protocol.Interrupted.Because("an object reads differently at the same version")

// reread takes another text for an object, as from an apiserver of another release. Those who have the old one find the difference.
func (h *CommonResourceEventHandler) reread(old, next *entry) {
	h.replace(old, next)
	var affected []*SelectorListener
	h.listeners.apply(&event{old: old, new: next}, func(g *group, _ effect) {
		for l := range g.members.All {
			affected = append(affected, l)
		}
	})
	for _, l := range affected {
		h.remove(l)
		l.stream.Refuse(errReread)
	}
}
