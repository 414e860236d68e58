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
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// watchTimeout is short because only a watch that ends on time shows that it was not stuck, and held nothing back.
	watchTimeout = 8
	// A watch that ends over lateAfter past its timeout shows nothing, and at stuckAfter it is begun again.
	lateAfter, stuckAfter = 2 * time.Second, 10 * time.Second
	// describeEvery spaces the checks of the resource between watches that ran their full time.
	describeEvery = 5 * time.Minute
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
	// changed has the keys of the events at that version, and deleted says that the last of them was a deletion.
	changed     sets.Set[string]
	deleted     bool
	nudged      bool
	describedAt time.Time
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
	began := time.Now()
	records, version, err := t.source.api.list(t.ctx, t.resource, nil)
	if err != nil {
		return nil, t.end(err)
	}
	t.listed(t.ctx, records, version, began)
	list := &unstructured.UnstructuredList{}
	list.SetResourceVersion(formatVersion(version))
	for _, r := range records {
		list.Items = append(list.Items, *wrap(&step{version: r.Version, record: r}))
	}
	return list, nil
}

func (t *tap) listed(ctx context.Context, records []*record.Record, version uint64, began time.Time) {
	if t.source.note(ctx, &step{resource: t.resource, listed: records, version: version, currentAt: began}) {
		t.version = version
	}
}

// Watch starts a streaming list, or goes on from the last version.
func (t *tap) Watch(_ context.Context, options metav1.ListOptions) (watch.Interface, error) {
	streaming := options.SendInitialEvents != nil && *options.SendInitialEvents
	if streaming && t.version != 0 {
		return nil, t.end(interrupted("the informer lists again"))
	}
	timeout := int64(watchTimeout)
	switch {
	case streaming:
		timeout = *options.TimeoutSeconds
	case t.nudged:
		t.nudged, timeout = false, nudgeTimeout
	}
	ctx, cancel := context.WithCancel(t.ctx)
	w := &tappedWatch{tap: t, ctx: ctx, cancel: cancel, results: make(chan watch.Event), stopped: make(chan struct{}), lasts: time.Duration(timeout) * time.Second}
	notReady := t.source.api.cluster.Ready(ctx)
	w.askedAt = time.Now()
	unanswered := time.AfterFunc(w.lasts+stuckAfter, cancel)
	events, err := t.source.api.watch(ctx, t.resumeFrom(), timeout)
	unanswered.Stop()
	w.answeredAt = time.Now()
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
	go w.run(events)
	return w, nil
}

// resumeFrom goes back before the last deletions where a watch may have ended in the middle of them.
func (t *tap) resumeFrom() uint64 {
	if t.deleted && t.source.api.expires() {
		return t.version - 1
	}
	return t.version
}

// tappedWatch hands events to the informer one at a time, so that it knows which were taken.
type tappedWatch struct {
	*tap
	ctx     context.Context
	cancel  context.CancelFunc
	results chan watch.Event
	stopped chan struct{}
	initial []*record.Record

	lasts               time.Duration
	askedAt, answeredAt time.Time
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
		// The informer would take a watch that ends right after the list, with no event, for a failure.
		w.send(watch.Event{Type: watch.Bookmark, Object: wrap(&step{version: w.version})})
	case errors.Is(err, io.EOF):
		if err := w.endedInOrder(); err != nil {
			_ = w.end(err) // the informer is not listening
		}
	case protocol.Unsupported.Is(err):
		_ = w.end(err)
	default:
		// The connection may have died with the apiserver, and that may come back restored.
		_ = w.end(interrupted(err.Error()))
	}
}

// endedInOrder notes what the watch's end shows, and checks that another can continue it.
func (w *tappedWatch) endedInOrder() error {
	// The apiserver also closes watches when their CRD changes or goes.
	early := time.Since(w.askedAt) < w.lasts
	if early || time.Since(w.describedAt) > describeEvery {
		w.describedAt = time.Now()
		if err := w.source.api.unchanged(w.tap.ctx, w.resource, w.version); err != nil {
			return err
		}
	}
	switch {
	case early:
		w.source.note(w.tap.ctx, &step{currentAt: w.askedAt})
	case time.Since(w.answeredAt) < w.lasts+lateAfter:
		w.source.note(w.tap.ctx, &step{currentAt: w.askedAt.Add(w.lasts)})
	}
	return nil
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
	case <-time.After(time.Until(w.answeredAt.Add(w.lasts + stuckAfter))):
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
		w.listed(w.ctx, w.initial, e.version, w.askedAt)
		w.initial = nil
		// Short watches take over from here.
		signal(w.source.nudge)
		return handOver()
	case e.kind == watch.Bookmark && (w.version == 0 || e.version <= w.version):
		return true
	case w.version == 0 || e.version < w.version:
		return false
	case e.kind == watch.Bookmark:
		w.reach(e)
		return w.source.note(w.ctx, next) && handOver()
	case e.version == w.version && w.changed.Has(e.record.Key):
		return true
	}
	w.reach(e)
	return w.source.number(w.ctx, next, handOver)
}

func (t *tap) reach(e apiEvent) {
	if e.version > t.version {
		t.changed.Clear()
	}
	if e.record != nil {
		t.changed.Insert(e.record.Key)
	}
	t.version, t.deleted = e.version, e.kind == watch.Deleted
}
