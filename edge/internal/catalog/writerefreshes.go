package catalog

import (
	"context"

	"golang.org/x/sync/errgroup"
)

// writeRefreshes are the refreshes of dormant views that one write causes.
type writeRefreshes struct {
	write   *write
	started int
	running errgroup.Group
}

func newWriteRefreshes(w *write) *writeRefreshes {
	r := &writeRefreshes{write: w}
	r.running.SetLimit(refreshesAtOnce)
	return r
}

func (r *writeRefreshes) start(ctx context.Context, v *view) {
	// A dormant view inside one that is further is never read.
	if r.started == refreshesPerWrite || v.widerAndFurther() != nil || ctx.Err() != nil {
		return
	}
	r.started++
	r.running.Go(func() error {
		r.write.awaitView(ctx, v)
		return nil
	})
}

func (r *writeRefreshes) wait() { _ = r.running.Wait() } // none has an error
