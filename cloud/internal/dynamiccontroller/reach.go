package dynamiccontroller

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/cloud/internal/collection"
)

const (
	// A handler that is behind a node gets lagGrace for events on their way, then bookmarkGrace to fetch a bookmark.
	lagGrace      = 100 * time.Millisecond
	bookmarkGrace = 6 * time.Second
)

// frontier is how far the cluster is. One answer serves all the nodes that come from another replica at once.
type frontier struct {
	collection *collection.Collection
	asking     *semaphore.Weighted
	// version is guarded by asking.
	version uint64
}

func newFrontier(of *collection.Collection) *frontier {
	return &frontier{collection: of, asking: semaphore.NewWeighted(1)}
}

func (f *frontier) reached(ctx context.Context, version uint64) (reached bool, err error) {
	if err := f.asking.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer f.asking.Release(1)
	if f.version < version {
		f.version, err = f.collection.Current(ctx, nil)
	}
	return f.version >= version, err
}

// reach waits until the handler is as far as a node has been, unless the cluster
// itself is not: then it was restored, and the node must go back.
func (h *CommonResourceEventHandler) reach(ctx context.Context, version uint64) error {
	within := func(grace time.Duration) error {
		limited, cancel := context.WithTimeout(ctx, grace)
		defer cancel()
		return h.await(limited, func() bool { return h.version >= version })
	}
	if err := within(lagGrace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	if reached, err := h.frontier.reached(ctx, version); !reached {
		return err
	}
	h.informer.Nudge()
	if err := within(bookmarkGrace); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	// A resource without a watch cache has no bookmarks. Only a new list helps.
	h.informer.Abandon("a node is ahead of the informer")
	return h.await(ctx, func() bool { return h.version >= version })
}
