package source

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/metarelay/metarelay/edge/internal/catalog"
	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// viewWait is how long a read waits for its view. The view goes on arriving after that.
	viewWait = time.Minute
	// futureWait is how long the apiserver waits for a version that it has not reached.
	futureWait = 3 * time.Second
)

var (
	// ErrNotShown means that a get's object is not one that its caller is known to have a right to.
	ErrNotShown = errors.New("metarelay does not know of such a right and cannot ask")

	errExpiredPage = apierrors.NewResourceExpired("The provided continue parameter is too old to display a consistent list result. " +
		"You can start a new list without the continue parameter.")
	errNoPast = errors.New("the node does not have the state of that version")
)

// Local answers from the node's views.
type Local struct {
	views    *catalog.Catalog
	bodies   *store.Bodies
	memory   *memory.Budget
	catchUps *catchUps
	expired  prometheus.Counter
}

// NewLocal returns it.
func NewLocal(views *catalog.Catalog, s *store.Store, budget *memory.Budget, registry prometheus.Registerer) *Local {
	return &Local{
		views: views, bodies: s.Bodies, memory: budget, catchUps: loadCatchUps(s, views.Epoch),
		expired: promauto.With(registry).NewCounter(prometheus.CounterOpts{
			Name: "metarelay_edge_watchers_expired_total", Help: "Watchers that fell off the end of a view's history.",
		}),
	}
}

func (l *Local) open(ctx context.Context, read *Read, q catalog.Query) (*catalog.Reader, *Answer, error) {
	q.Scope, q.Caller, q.AtLeast, q.Metadata = read.Scope, read.Caller, read.atLeast, read.Form == Metadata
	q.Latest = read.Latest && !q.Watch
	if read.Form == Table {
		// However many rows are asked for, they are not the objects.
		q.Frugal, q.Page = true, 0
	}
	ctx, cancel := context.WithTimeoutCause(ctx, viewWait, errors.New("the data is still on its way to the node"))
	defer cancel()
	reader, err := l.views.Open(ctx, q)
	if notHeld, ok := errors.AsType[*catalog.NotHeld](err); ok {
		// A glance, or a disk that fails, is not worth the stored state. A page that only a budget turns away is no glance.
		glance := q.Frugal && (q.Page == 0 || !mirror.OverBudget(notHeld.Cause))
		outruns := !glance && !q.Watch && !errors.Is(err, store.ErrWrite) && l.views.MayAnswer(read.Scope)
		return nil, nil, &Unserved{Otherwise: notHeld.Cause, Resource: notHeld.Resource, outruns: outruns}
	}
	if err != nil {
		return nil, nil, err
	}
	return reader, &Answer{Resource: reader.Resource, Age: reader.Age(), reader: reader, close: reader.Close}, nil
}

func (l *Local) item(reader *catalog.Reader, o *store.Object, version uint64) Item {
	return Item{bodies: l.bodies, reader: reader, object: o, version: version}
}

// reach makes sure that a view is not older than a version.
func reach(ctx context.Context, reader *catalog.Reader, version uint64) error {
	if version == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, futureWait)
	defer cancel()
	if reader.Reach(ctx, version) {
		return nil
	}
	tooLarge := apierrors.NewTimeoutError(fmt.Sprintf("Too large resource version: %d, current: %d", version, reader.Snapshot().Version), 1)
	tooLarge.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge, Message: "Too large resource version"}}
	return &Unserved{Otherwise: tooLarge}
}

// Get implements Source.
func (l *Local) Get(ctx context.Context, read *Read) (*Answer, error) {
	// What an object may be shown by can lie anywhere in it.
	whole := *read
	if read.Only != nil && read.Form == Metadata {
		whole.Form = WholeObjects
	}
	reader, answer, err := l.open(ctx, &whole, catalog.Query{Get: true})
	if err != nil {
		return nil, err
	}
	if answer.Objects, err = l.get(ctx, reader, read); err != nil {
		answer.Close()
		return nil, err
	}
	return answer, nil
}

func (l *Local) get(ctx context.Context, reader *catalog.Reader, read *Read) (*Objects, error) {
	if reader.Resource.Namespaced && read.Scope.Scope().Namespace == "" {
		return nil, protocol.Unsupported.Because("a get of this resource needs a namespace")
	}
	if err := reach(ctx, reader, read.Version); err != nil {
		return nil, err
	}
	found, err := l.page(ctx, reader, &Read{Scope: read.Scope}, reader.Snapshot(), nil)
	if err != nil {
		return nil, err
	}
	found.Single = true
	if read.Only == nil {
		return found, nil
	}
	for item := range found.All {
		if shown(item, read.Only, reader.Resource) {
			return found, nil
		}
	}
	return nil, ErrNotShown
}

func shown(item Item, only []*selector.Selector, resource *protocol.Resource) bool {
	json, err := item.JSON()
	if err != nil {
		return false
	}
	object, err := record.Parse(json)
	return err == nil && slices.ContainsFunc(only, func(s *selector.Selector) bool {
		matcher, err := s.Bind(resource)
		return err == nil && object.In(matcher)
	})
}

// List implements Source.
func (l *Local) List(ctx context.Context, read *Read) (*Answer, error) {
	q := catalog.Query{Frugal: read.Limit > 0 || read.Exact, Page: uint64(max(read.Limit, 0)), Continues: read.Exact && read.Start != ""}
	if read.Exact {
		q.From = read.Version
	}
	reader, answer, err := l.open(ctx, read, q)
	if err == nil {
		answer.Objects, err = l.list(ctx, reader, read)
	}
	if unserved, ok := errors.AsType[*Unserved](err); ok && q.Continues {
		unserved.Otherwise = errExpiredPage
	}
	if err != nil && answer != nil {
		answer.Close()
		answer = nil
	}
	return answer, err
}

func (l *Local) list(ctx context.Context, reader *catalog.Reader, read *Read) (*Objects, error) {
	if err := reach(ctx, reader, read.Version); err != nil {
		return nil, err
	}
	s := reader.Snapshot()
	if !read.Exact {
		return l.firstPage(ctx, reader, read, s)
	}
	earlier, known := s.Undo(read.Version)
	if !known {
		return nil, &Unserved{Otherwise: errNoPast}
	}
	objects, err := l.page(ctx, reader, read, s, earlier)
	if err == nil {
		objects.Version = read.Version
	}
	return objects, err
}
