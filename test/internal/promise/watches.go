package promise

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/watch"
)

// changesIn returns the changes that came in a calm, and that the cluster made in it.
func (w *Watch) changesIn(c Calm) (got []Event) {
	for _, e := range w.Events {
		if e.IsChange() && c.contains(instant(e.At)) && e.Version > c.From && e.Version <= c.To {
			got = append(got, e)
		}
	}
	return got
}

// checkFaithful: in a calm, the events are the apiserver's, one by one.
func checkFaithful(o *oracle, broken report) {
	for _, s := range o.Sessions {
		for i, w := range s.Watches {
			// A client that was away may have let its view sleep, which then catches up first.
			steady := w.Start
			if i > 0 && s.Watches[i-1].Left {
				steady += restTime
			}
			for _, c := range o.Calms {
				if steady > c.Start || w.End < c.Start {
					continue
				}
				// A write whose outcome was unknown may have landed while the relay caught up.
				c.From = max(c.From, o.versionBy(c.Start))
				got, want := w.changesIn(c), o.timeline(s.List.Query).after(c.From)
				if want = want[:min(len(got), len(want))]; !slices.EqualFunc(want, got, step.is) {
					broken("events in a calm are not the apiserver's", s.List.Query, c.End, fmt.Sprintf("got %v, and the apiserver sent %v", got, want))
				}
			}
		}
	}
}

// checkIsolated: whatever happens to other nodes, a sheltered one's watchers get every event.
func checkIsolated(o *oracle, broken report) {
	for _, shelter := range o.Shelters {
		for _, s := range o.Sessions {
			if s.List.Node != shelter.Node || !s.span().contains(instant(shelter.Start)) {
				continue
			}
			// Its first events may come while the calm before it is still ending.
			byItsEnd := Calm{Span{End: shelter.End}, shelter.From, shelter.To}
			var got []Event
			for _, w := range s.Watches {
				got = append(got, w.changesIn(byItsEnd)...)
			}
			if want := o.timeline(s.List.Query).after(shelter.From).upTo(shelter.To); !slices.EqualFunc(want, got, step.is) {
				broken("another node's faults reach a bystander", s.List.Query, shelter.End, fmt.Sprintf("got %v, and the apiserver sent %v", got, want))
			}
		}
	}
}

// span is the time in which the client relied on the session.
func (s *Session) span() Span {
	if len(s.Watches) == 0 {
		return instant(s.List.End)
	}
	last := s.Watches[len(s.Watches)-1]
	if n := len(last.Events); n > 0 && last.Events[n-1].Type == watch.Error {
		return Span{s.List.End, last.Events[n-1].At}
	}
	return Span{s.List.End, last.End}
}

// checkConvergent: no outage closes a watch, and once the relay is left alone each watcher has the cluster's state.
func checkConvergent(o *oracle, broken report) {
	for _, s := range o.Sessions {
		o.informer(s).checkStaysOpen(broken)
		o.informer(s).checkSettles(broken)
	}
}

func (in *informer) checkStaysOpen(broken report) {
	for _, w := range in.Watches {
		in.resume(w)
		for i := range w.Events {
			in.take(w, i)
		}
		// A watch that the apiserver serves cannot outlast an outage.
		excused := w.Left || w.Forwarded || w.refused() || w.expired() && (!in.onView || in.diverted(w))
		if w.Code == http.StatusOK && !excused && !in.killed(in.List.Node, w.Span) {
			broken("a running node closes a watch", in.List.Query, w.End, fmt.Sprintf("from %d, after %v", w.From, w.Events[max(len(w.Events)-3, 0):]))
		}
	}
}

// diverted says that the cloud may have been unable to follow the cluster for so long that the watch turned to the apiserver.
func (in *informer) diverted(w *Watch) bool { return in.longTrouble(w.End) }

// settling is a time by which watchers must have the state at a version.
type settling struct {
	at      time.Duration
	version uint64
}

func (in *informer) checkSettles(broken report) {
	var due []settling
	for _, c := range in.Calms {
		due = append(due, settling{c.Start, c.From}, settling{c.End, c.To})
	}
	due = slices.DeleteFunc(due, func(s settling) bool { return !in.span().contains(instant(s.at)) })
	checkUntil := func(now time.Duration) {
		for ; len(due) > 0 && due[0].at < now; due = due[1:] {
			// A write whose outcome was unknown may have come later still.
			if version := max(due[0].version, in.version); !in.has(version) {
				broken("a watcher does not catch up", in.List.Query, due[0].at, fmt.Sprintf("has %v, and the cluster at %d %v", in.state, version, in.timeline.state(version)))
			}
		}
	}
	for _, w := range in.Watches {
		checkUntil(w.Start)
		in.resume(w)
		for i, e := range w.Events {
			checkUntil(e.At)
			in.take(w, i)
		}
		checkUntil(w.End)
	}
}
