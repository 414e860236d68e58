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
	"github.com/metarelay/metarelay/internal/header"
)

const (
	// A watch without a timeout ends after between one and two of these, as at the apiserver.
	defaultWatchTime = 30 * time.Minute
	maxWatchSeconds  = 1 << 30
)

// watchClient is the connection of a watch whose head has been sent.
type watchClient interface {
	// writer takes the body's next write. last says that this ends a message.
	writer(last bool) io.Writer
	// added hears that the body has one more whole event.
	added(*body) error
	flush() error
	// end ends the watch. torn says that this is in the middle of an event.
	end(torn bool)
}

// watcher renders a watch's events. It implements source.Sink.
type watcher struct {
	format *render.Format
	client watchClient
	body   *body
	// unflushed says that events have been added since the last flush.
	unflushed bool
}

// watch returns an error only before it has answered.
func (r *read) watch(answer *source.Answer, format *render.Format) error {
	lifetime := defaultWatchTime + rand.N(defaultWatchTime) //nolint:gosec // jitter
	if seconds := r.options.TimeoutSeconds; seconds != nil && *seconds != 0 {
		lifetime = time.Duration(max(min(*seconds, maxWatchSeconds), -1)) * time.Second
	}
	// This context ends with the watch: by its timeout, by its client, or with its caller's right.
	ctx, cancel := context.WithTimeout(r.ctx(), lifetime)
	defer cancel()
	var client watchClient
	var err error
	if header.IsWebSocket(r.r.Header) {
		client, err = r.beginSocket(answer, format, cancel)
	} else {
		client = r.beginStream(answer, format)
	}
	if client == nil {
		return err
	}
	w := &watcher{format: format, client: client}
	w.body = &body{ctx: r.ctx(), budget: r.Memory, begin: func(last bool, _ int) (io.Writer, error) { return client.writer(last), r.pass.Await(ctx) }}
	defer w.body.discard()

	err = answer.Events(ctx, w)
	if !w.body.torn {
		if err != nil && ctx.Err() == nil && !errors.Is(err, errClientGone) {
			_ = w.add(format.ErrorEvent(statusJSON(statusOf(err)))) // the client may have gone
		}
		_ = w.Flush() // likewise
	}
	client.end(w.body.torn)
	return nil
}

func (w *watcher) add(event render.Pieces, err error) error {
	if err != nil {
		return err
	}
	w.unflushed = true
	if err := w.body.Add(event); err != nil {
		return err
	}
	return w.client.added(w.body)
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
	if err != nil {
		return err
	}
	return w.client.added(w.body)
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

// streamClient gets a watch as the body of an HTTP answer.
type streamClient struct{ patientWriter }

// beginStream returns nil if the client has gone.
func (r *read) beginStream(answer *source.Answer, format *render.Format) watchClient {
	r.describe(answer)
	r.w.Header().Set("Content-Type", format.WatchContentType())
	r.w.WriteHeader(http.StatusOK)
	client := streamClient{patientWriter{r.w}}
	if client.flush() != nil {
		return nil
	}
	return client
}

func (s streamClient) writer(bool) io.Writer { return s.patientWriter }
func (streamClient) added(*body) error       { return nil }

func (streamClient) end(torn bool) {
	if torn {
		abort()
	}
}
