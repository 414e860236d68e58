// Package eventqueue keeps the kubelet's Events through an outage and a reboot, and delivers them afterwards. The kubelet itself would drop them.
package eventqueue

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/strategicpatch"

	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	// Beyond maxEvents or maxBytes, the Event that was last repeated longest ago goes.
	maxEvents, maxBytes = 2000, 2 << 20
	maxEventBytes       = 64 << 10
)

// ErrUnknown means that an Event is not in the queue.
var ErrUnknown = errors.New("the Event is not queued")

// entry is one Event, with all its repetitions.
type entry struct {
	// Order rises with each change of the queue. The node's clock may not.
	Order uint64          `json:"order"`
	Event json.RawMessage `json:"event"`
}

// Queue holds Events by namespace and name.
type Queue struct {
	// Fixed.
	store   *store.Store
	added   chan struct{}
	dropped prometheus.Counter

	// mu is held while the store is written, so that it has the changes in order.
	mu      sync.Mutex
	entries map[string]entry
	bytes   int
	last    uint64
}

// Load returns the stored queue.
func Load(s *store.Store, registry prometheus.Registerer) *Queue {
	with := promauto.With(registry)
	q := &Queue{store: s, added: make(chan struct{}, 1), entries: map[string]entry{}, dropped: with.NewCounter(prometheus.CounterOpts{
		Name: "metarelay_edge_events_dropped_total", Help: "Events of the kubelet's that the queue had no room for, or that the apiserver refused.",
	})}
	for key, text := range s.Entries(store.Events) {
		var e entry
		_ = json.Unmarshal(text, &e) // the apiserver refuses what is left of it
		q.entries[key] = e
		q.bytes += len(e.Event)
		q.last = max(q.last, e.Order)
	}
	with.NewGaugeFunc(prometheus.GaugeOpts{Name: "metarelay_edge_events_queued", Help: "Events of the kubelet's that wait for the link."}, func() float64 {
		q.mu.Lock()
		defer q.mu.Unlock()
		return float64(len(q.entries))
	})
	return q
}

func keyOf(namespace, name string) string { return namespace + "/" + name }

// Add queues an Event, in place of an earlier one of its name, and returns its JSON.
func (q *Queue) Add(namespace string, event *corev1.Event) ([]byte, error) {
	if event.Name == "" || cmp.Or(event.Namespace, namespace) != namespace {
		return nil, errors.New("the Event has no name, or another namespace than its path")
	}
	event.TypeMeta = metav1.TypeMeta{Kind: "Event", APIVersion: "v1"}
	event.Namespace, event.ResourceVersion = namespace, ""
	text, err := json.Marshal(event)
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return text, q.put(keyOf(namespace, event.Name), text)
}

// Repeat applies a strategic merge patch to a queued Event, and returns its JSON.
func (q *Queue) Repeat(namespace, name string, patch []byte) ([]byte, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	queued, found := q.entries[keyOf(namespace, name)]
	if !found {
		return nil, ErrUnknown
	}
	text, err := strategicpatch.StrategicMergePatch(queued.Event, patch, &corev1.Event{})
	if err != nil {
		return nil, err
	}
	return text, q.put(keyOf(namespace, name), text)
}

// put needs mu held.
func (q *Queue) put(key string, event []byte) error {
	if len(event) > maxEventBytes {
		return fmt.Errorf("the Event has over %d bytes", maxEventBytes)
	}
	changes := map[string][]byte{}
	q.forget(key)
	for len(q.entries) >= maxEvents || q.bytes+len(event) > maxBytes {
		oldest := q.oldest()
		q.forget(oldest)
		changes[oldest] = nil
		q.dropped.Inc()
	}
	q.last++
	e := entry{q.last, event}
	q.entries[key] = e
	q.bytes += len(event)
	changes[key], _ = json.Marshal(e) //nolint:errchkjson // the Event is valid JSON
	q.store.Save(store.Events, changes)
	select {
	case q.added <- struct{}{}:
	default:
	}
	return nil
}

// forget needs mu held.
func (q *Queue) forget(key string) {
	q.bytes -= len(q.entries[key].Event)
	delete(q.entries, key)
}

// oldest needs mu held, and an entry.
func (q *Queue) oldest() string {
	return slices.MinFunc(slices.Collect(maps.Keys(q.entries)), func(a, b string) int { return cmp.Compare(q.entries[a].Order, q.entries[b].Order) })
}

// next waits for an entry. It fails when ctx ends.
func (q *Queue) next(ctx context.Context) (string, entry, error) {
	for {
		if key, e, found := q.peek(); found {
			return key, e, nil
		}
		select {
		case <-q.added:
		case <-ctx.Done():
			return "", entry{}, ctx.Err()
		}
	}
}

func (q *Queue) peek() (key string, e entry, found bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.entries) == 0 {
		return "", e, false
	}
	key = q.oldest()
	return key, q.entries[key], true
}

// done removes an entry, unless its Event has been repeated since.
func (q *Queue) done(key string, e entry) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.entries[key].Order == e.Order {
		q.forget(key)
		q.store.Save(store.Events, map[string][]byte{key: nil})
	}
}
