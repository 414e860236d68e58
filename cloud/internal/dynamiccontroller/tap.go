package dynamiccontroller

import (
	"context"
	"errors"
	"io"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// nudgeTimeout is that of a watch which is to bring a bookmark. The apiserver sends one 2 s before the end.
	nudgeTimeout = 3
	// shortestWatch is how long a watch must last for the informer not to take its end for a failure.
	shortestWatch = 1100 * time.Millisecond
)

// errFallBack is an error that the informer does not know, so that it tries a plain list instead of waiting.
var errFallBack = errors.New("the streaming list failed")

// tap is the dynamic client of one informer. It alone sees the true order of
// events, bookmarks and breaks, and it leaves objects as the apiserver wrote them.
type tap struct {
	dynamic.NamespaceableResourceInterface
	ctx      context.Context
	source   *source
	resource *protocol.Resource

	// The informer makes one call, or reads one watch, at a time.
	version uint64 // 0 until the first list is complete
	nudged  bool
}

func (t *tap) Resource(schema.GroupVersionResource) dynamic.NamespaceableResourceInterface { return t }

func (t *tap) Namespace(string) dynamic.ResourceInterface { return t }

// end notes the end of the history, and keeps the informer from trying anything else.
func (t *tap) end(err error) error {
	t.source.note(t.ctx, &step{end: err})
	<-t.ctx.Done()
	return errFallBack
}

func interrupted(cause string) error {
	return protocol.Interrupted.Because("the cloud's watch broke: " + cause)
}

// List serves an informer whose apiserver does not stream lists.
func (t *tap) List(context.Context, metav1.ListOptions) (*unstructured.UnstructuredList, error) {
	if t.version != 0 {
		return nil, t.end(interrupted("the informer lists again"))
	}
	records, version, err := t.source.api.list(t.ctx, t.resource, nil)
	if err != nil {
		return nil, t.end(err)
	}
	t.listed(t.ctx, records, version)
	list := &unstructured.UnstructuredList{}
	list.SetResourceVersion(formatVersion(version))
	for _, r := range records {
		list.Items = append(list.Items, *wrap(&step{version: r.Version, record: r}))
	}
	return list, nil
}

func (t *tap) listed(ctx context.Context, records []*record.Record, version uint64) {
	if t.source.note(ctx, &step{resource: t.resource, listed: records, version: version}) {
		t.version = version
	}
}

// Watch starts a streaming list, or goes on from the last version.
func (t *tap) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	streaming := options.SendInitialEvents != nil && *options.SendInitialEvents
	if streaming && t.version != 0 {
		return nil, t.end(interrupted("the informer lists again"))
	}
	timeout := *options.TimeoutSeconds
	if t.nudged {
		t.nudged, timeout = false, nudgeTimeout
	}
	ctx, cancel := context.WithCancel(t.ctx)
	notReady := t.source.api.cluster.Ready(ctx)
	events, err := t.source.api.watch(ctx, t.version, timeout)
	if err != nil {
		cancel()
		switch {
		case apierrors.IsResourceExpired(err) || apierrors.IsGone(err):
			return nil, t.end(interrupted(err.Error()))
		case streaming && !apierrors.IsForbidden(err):
			return nil, errFallBack
		}
		return nil, t.end(t.source.api.refusal(err, notReady))
	}
	w := &tappedWatch{tap: t, ctx: ctx, cancel: cancel, results: make(chan watch.Event), stopped: make(chan struct{})}
	go w.run(events)
	return w, nil
}

// tappedWatch hands events to the informer one at a time, so that it knows which were taken.
type tappedWatch struct {
	*tap
	ctx     context.Context
	cancel  context.CancelFunc
	results chan watch.Event
	stopped chan struct{}
	initial []*record.Record
}

func (w *tappedWatch) ResultChan() <-chan watch.Event { return w.results }

func (w *tappedWatch) Stop() {
	w.cancel()
	<-w.stopped
}

var (
	errNudged    = errors.New("nudged")
	errAbandoned = errors.New("a node is ahead of the informer")
)

func (w *tappedWatch) run(events *eventStream) {
	defer close(w.stopped)
	defer close(w.results)
	asked, pumped := make(chan error, 1), make(chan struct{})
	go func() {
		asked <- w.awaitSignal(pumped)
		events.close()
	}()
	err := w.pump(events)
	close(pumped)
	if signalled := <-asked; signalled != nil {
		err = signalled
	}
	switch {
	case w.ctx.Err() != nil:
	case w.version == 0:
		w.send(watch.Event{Type: watch.Error, Object: &metav1.Status{Message: errFallBack.Error()}})
	case errors.Is(err, errNudged):
		w.nudged = true
	case errors.Is(err, io.EOF):
		// The apiserver also closes watches when their CRD changes or goes.
		if err := w.source.api.unchanged(w.tap.ctx, w.resource, w.version); err != nil {
			_ = w.end(err) // the informer is not listening
		}
	case protocol.Unsupported.Is(err):
		_ = w.end(err)
	default:
		// The connection may have died with the apiserver, and that may come back restored.
		_ = w.end(interrupted(err.Error()))
	}
}

func (w *tappedWatch) awaitSignal(pumped <-chan struct{}) error {
	select {
	case <-time.After(shortestWatch):
	case <-pumped:
		return nil
	}
	select {
	case <-w.source.nudge:
		return errNudged
	case <-w.source.abandon:
		return errAbandoned
	case <-pumped:
		return nil
	}
}

func (w *tappedWatch) pump(events *eventStream) error {
	for {
		e, err := events.next()
		if err != nil {
			return err
		}
		if !w.pass(e) {
			return errors.New("events came out of order")
		}
	}
}

func (w *tappedWatch) send(e watch.Event) bool {
	select {
	case w.results <- e:
		return true
	case <-w.ctx.Done():
		return false
	}
}

func (w *tappedWatch) pass(e apiEvent) bool {
	next := &step{version: e.version, record: e.record, deleted: e.kind == watch.Deleted, readAt: time.Now()}
	object := wrap(next)
	handOver := func() bool { return w.send(watch.Event{Type: e.kind, Object: object}) }
	switch {
	case w.version == 0 && e.kind == watch.Added:
		w.initial = append(w.initial, e.record)
		return handOver()
	case w.version == 0 && e.endsList:
		object.SetAnnotations(map[string]string{metav1.InitialEventsAnnotationKey: "true"})
		w.listed(w.ctx, w.initial, e.version)
		w.initial = nil
		return handOver()
	case e.kind == watch.Bookmark && (w.version == 0 || e.version <= w.version):
		return true
	case w.version == 0 || e.version <= w.version:
		return false
	}
	w.version = e.version
	if e.kind == watch.Bookmark {
		return w.source.note(w.ctx, next) && handOver()
	}
	return w.source.number(w.ctx, next, handOver)
}
