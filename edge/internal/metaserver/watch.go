package metaserver

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/metarelay/metarelay/edge/internal/render"
	"github.com/metarelay/metarelay/edge/internal/source"
)

const (
	// A watch without a timeout ends after between one and two of these, as at the apiserver.
	defaultWatchTime = 30 * time.Minute
	maxWatchSeconds  = 1 << 30
)

// watcher is a watch whose headers have been sent.
type watcher struct {
	format *render.Format
	client patientWriter
	body   *body
	// unflushed says that events have been added since the last flush.
	unflushed bool
}

func (r *read) watch(answer *source.Answer, format *render.Format) {
	lifetime := defaultWatchTime + rand.N(defaultWatchTime) //nolint:gosec // jitter
	if seconds := r.options.TimeoutSeconds; seconds != nil && *seconds != 0 {
		lifetime = time.Duration(max(min(*seconds, maxWatchSeconds), -1)) * time.Second
	}
	// This context ends with the watch: by its timeout, by its client, or with its caller's right.
	ctx, cancel := context.WithTimeout(r.ctx(), lifetime)
	defer cancel()
	w := &watcher{format: format, client: patientWriter{r.w}}
	w.body = &body{ctx: r.ctx(), budget: r.Memory, begin: func(bool, int) (io.Writer, error) { return w.client, r.pass.Await(ctx) }}
	defer w.body.discard()

	r.describe(answer)
	r.w.Header().Set("Content-Type", format.WatchContentType())
	r.w.WriteHeader(http.StatusOK)
	if w.client.flush() != nil {
		return
	}
	err := answer.Events(ctx, w)
	if w.body.torn {
		abort()
	}
	if err != nil && ctx.Err() == nil && !errors.Is(err, errClientGone) {
		_ = w.add(format.ErrorEvent(statusJSON(statusOf(err)))) // the client may have gone
	}
	_ = w.Flush() // likewise
}

func (w *watcher) add(event render.Pieces, err error) error {
	if err != nil {
		return err
	}
	w.unflushed = true
	return w.body.Add(event)
}

// Send implements source.Sink.
func (w *watcher) Send(e source.Event) error {
	switch {
	case e.Table != nil:
		return w.add(render.RawEvent(e.Type, e.Table), nil)
	case e.Type == watch.Bookmark:
		return w.add(w.format.Bookmark(e.Version, e.EndsState))
	}
	w.unflushed = true
	err := w.format.WriteEvent(w.body, e.Type, e.Item)
	if w.body.torn {
		return errClientGone
	}
	return err
}

// Flush implements source.Sink.
func (w *watcher) Flush() error {
	if !w.unflushed {
		return nil
	}
	w.unflushed = false
	if w.body.flush(false) != nil || w.client.flush() != nil {
		return errClientGone
	}
	return nil
}
