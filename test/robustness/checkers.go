package robustness

import (
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/metarelay/metarelay/test/internal/api"
)

// Checker returns the first place where a history breaks its promise.
type Checker struct {
	Promise string
	Check   func(*History) error
}

// Checkers has one checker for each promise that faults can break.
var Checkers = []Checker{
	{"Faithful", checkFaithful}, {"Whole", checkWhole}, {"Resumable", checkResumable}, {"Forward", checkForward},
	{"Own writes", checkOwnWrites}, {"Autonomous", checkAutonomous}, {"Convergent", checkConvergent}, {"Isolated", checkIsolated},
}

func isChange(e api.Event) bool { return e.Type != "BOOKMARK" && e.Type != "ERROR" }

// checkFaithful: in a calm, the events are the apiserver's, one by one.
func checkFaithful(h *History) error {
	o := newOracle(h)
	for _, w := range h.Watches {
		for _, calm := range h.Calms {
			var got []api.Event
			for i, e := range w.Events {
				if isChange(e) && w.Start < calm.Start && w.Ticks[i] > calm.Start && w.Ticks[i] < calm.End {
					got = append(got, e)
				}
			}
			if len(got) == 0 {
				continue
			}
			if want := o.events(w.Query, got[0].Version-1); len(want) < len(got) || !slices.Equal(got, want[:len(got)]) {
				return fmt.Errorf("%v got %v, and the apiserver sent %v", w.Query, got, want[:min(len(got), len(want))])
			}
		}
	}
	return nil
}

// checkWhole: every list is the cluster's state at the list's version.
func checkWhole(h *History) error {
	o := newOracle(h)
	for _, r := range h.Reads {
		if r.Code != http.StatusOK {
			continue
		}
		if want := o.state(r.Query, r.Version); r.Version == 0 || !maps.Equal(r.Objects, want) {
			return fmt.Errorf("%v listed %v at %d, when the cluster had %v", r.Query, r.Objects, r.Version, want)
		}
	}
	return nil
}

// checkResumable: a watch is a sequence of the apiserver's next events, and of
// batches that end in a bookmark at which the watcher has the cluster's state.
func checkResumable(h *History) error {
	o := newOracle(h)
	for _, w := range slices.Concat(h.Watches, h.Bystanders) {
		state, at, inBatch := o.state(w.Query, w.From), w.From, false
		var newest uint64
		for _, e := range w.Events {
			next := o.events(w.Query, at)
			switch {
			case e.Type == "ERROR":
				if e.Get("code").Int() != http.StatusGone {
					return fmt.Errorf("%v from %d ended with %s", w.Query, w.From, e.Object)
				}
			case e.Type == "BOOKMARK":
				if want := o.state(w.Query, e.Version); e.Version < max(at, newest) || !maps.Equal(state, want) {
					return fmt.Errorf("%v from %d had %v at bookmark %d, when the cluster had %v", w.Query, w.From, state, e.Version, want)
				}
				at, inBatch = e.Version, false
			case !inBatch && len(next) > 0 && e == next[0]:
				state.apply(e)
				at = e.Version
			default:
				if err := checkInBatch(o, state, e, max(at, newest)); err != nil {
					return fmt.Errorf("%v from %d, after %d: %w", w.Query, w.From, at, err)
				}
				state.apply(e)
				inBatch = true
			}
			if isChange(e) {
				newest = max(newest, e.Version)
			}
		}
		// Only the death of the node may cut a batch short.
		if inBatch && w.Settled != 0 {
			return fmt.Errorf("%v from %d skipped events after %d, and no bookmark closed that as a batch: %v", w.Query, w.From, at, w.Events)
		}
	}
	return nil
}

func checkInBatch(o *oracle, state State, e api.Event, newest uint64) error {
	held, has := state[e.Name]
	switch {
	case has == (e.Type == "ADDED"):
		return fmt.Errorf("%v does not fit what the watcher has: %v", e, state)
	case e.Type == "DELETED" && (e.Version < newest || e.Object != restamp(held, e.Version)):
		return fmt.Errorf("%v is not the object that the watcher had, or comes late", e)
	case e.Type != "DELETED" && (e.Version <= newest || e.Object != o.object(e.Name, e.Version)):
		return fmt.Errorf("%v is not the cluster's object, or comes twice or late", e)
	}
	return nil
}

// successes groups the successful reads by query. One client makes a query's reads, so they are in order.
func successes(h *History) map[Query][]Read {
	byQuery := map[Query][]Read{}
	for _, r := range h.Reads {
		if r.Code == http.StatusOK {
			byQuery[r.Query] = append(byQuery[r.Query], r)
		}
	}
	return byQuery
}

// checkForward: a repeated read never has an older version.
func checkForward(h *History) error {
	for query, reads := range successes(h) {
		for i := 1; i < len(reads); i++ {
			if reads[i].Version < reads[i-1].Version {
				return fmt.Errorf("%v went back from %d to %d", query, reads[i-1].Version, reads[i].Version)
			}
		}
	}
	return nil
}

// checkOwnWrites: a read that starts after a write was acknowledged is at least that far, as far as its query can tell.
func checkOwnWrites(h *History) error {
	o := newOracle(h)
	for query, reads := range successes(h) {
		for _, r := range reads {
			var written uint64
			for _, w := range h.Writes {
				if w.Node == query.Node && w.Acked < r.Start {
					written = max(written, w.Version)
				}
			}
			if missed := o.events(query, r.Version); len(missed) > 0 && missed[0].Version <= written {
				return fmt.Errorf("%v listed at %d after the node had acknowledged %d, and so missed %v", query, r.Version, written, missed[0])
			}
		}
	}
	return nil
}

// checkAutonomous: a running node answers what it has answered before. The one
// exception is a node that knows its copy to lack one of its own writes.
func checkAutonomous(h *History) error {
	served := map[Query]Read{}
	for _, r := range h.Reads {
		last, before := served[r.Query]
		if r.Code == http.StatusOK {
			served[r.Query] = r
			continue
		}
		behind := slices.ContainsFunc(h.Writes, func(w Write) bool { return w.Node == r.Node && w.Version > last.Version })
		if before && r.Code != 0 && (r.Code != http.StatusServiceUnavailable || !behind) {
			return fmt.Errorf("%v got %d after it had been served at %d", r.Query, r.Code, last.Version)
		}
	}
	return nil
}

// checkConvergent: no outage closes a watch, and each that lived to a calm has the cluster's state.
func checkConvergent(h *History) error {
	o := newOracle(h)
	for _, w := range h.Watches {
		if w.Closed {
			return fmt.Errorf("%v from %d was closed after %v", w.Query, w.From, w.Events[max(len(w.Events)-3, 0):])
		}
		if w.Settled == 0 {
			continue
		}
		state := o.state(w.Query, w.From)
		for _, e := range w.Events {
			if isChange(e) && e.Version <= w.Settled {
				state.apply(e)
			}
		}
		if want := o.state(w.Query, max(w.Settled, w.From)); !maps.Equal(state, want) {
			return fmt.Errorf("%v from %d had %v when all had settled at %d, and the cluster %v", w.Query, w.From, state, w.Settled, want)
		}
	}
	return nil
}

// checkIsolated: whatever happens to other nodes, a bystander gets every event.
func checkIsolated(h *History) error {
	o := newOracle(h)
	for _, w := range h.Bystanders {
		want := o.events(w.Query, w.From)
		want = want[:after(want, w.Settled)]
		got := slices.DeleteFunc(slices.Clone(w.Events), func(e api.Event) bool { return e.Type == "BOOKMARK" || e.Version > w.Settled })
		if !slices.Equal(got, want) {
			return fmt.Errorf("the bystander got %v, and the apiserver sent %v", got, want)
		}
	}
	return nil
}
