package robustness

import (
	"slices"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
	"github.com/metarelay/metarelay/test/internal/promise"
)

// learned is how far the truth has been read from the apiserver.
type learned struct {
	version uint64
	// at is before every later change.
	at time.Duration
}

// learn reads the truth so far, from an apiserver that does not lag.
func (r *run) learn() {
	for _, s := range r.subjects {
		r.learnOf(s)
	}
}

func (r *run) learnOf(s *subject) {
	before := s.Now()
	marker, err := s.Mark(r.T.Context())
	r.Must(err)
	w := r.Watch(r.Cluster, api.Query(s.path, "resourceVersion=%d", s.learned.version))
	defer w.Stop()
	var events []api.Event
	r.Until("the apiserver's events", func() bool {
		ended := w.Ended()
		events = w.Changes()
		i := slices.IndexFunc(events, func(e api.Event) bool { return e.Version == marker })
		if i < 0 && ended {
			r.T.Fatalf("the apiserver ended its watch: %.1000v", events[max(len(events)-1, 0):])
		}
		events = events[:i+1]
		return i >= 0
	})
	s.Record(func(h *promise.History, now time.Duration) {
		for _, e := range events {
			h.Truth = append(h.Truth, promise.Change{Event: e, Span: promise.Span{Start: s.learned.at, End: now}})
		}
	})
	s.learned = learned{marker, before}
}

// forgetting does what destroys the apiserver's history. The replicas' Leases move the cluster's version on meanwhile.
func (r *run) forgetting(do func()) {
	r.around((*subject).HoldWriters, func() {
		r.learn()
		do()
		for _, s := range r.subjects {
			s.learned.version = r.Get(r.Cluster, s.path).Version()
		}
	})
}
