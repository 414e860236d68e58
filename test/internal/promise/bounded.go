package promise

import (
	"fmt"
	"net/http"
)

// checkBounded: a node stays within its budgets, and online it forwards what does not fit.
func checkBounded(o *oracle, broken report) {
	for _, s := range o.Samples {
		settings := o.Nodes[s.Node]
		if s.ViewBytes > settings.DiskBudget {
			broken("a node is over its disk budget", Query{Node: s.Node}, s.End, fmt.Sprintf("%d bytes of %d", s.ViewBytes, settings.DiskBudget))
		}
		if s.MemoryBytes > settings.MemoryBudget {
			broken("a node is over its memory budget", Query{Node: s.Node}, s.End, fmt.Sprintf("%d bytes of %d", s.MemoryBytes, settings.MemoryBudget))
		}
	}
	for _, r := range o.Reads {
		expiredPage := r.Pages > 1 && r.Code == http.StatusGone
		if !r.Answered() && !r.Unfinished && !expiredPage && o.calm(r.Span) {
			broken("a read fails online", r.Query, r.End, r.outcome())
		}
	}
	for _, s := range o.Sessions {
		for _, w := range s.Watches {
			if w.Code != http.StatusOK && !w.expired() && !w.Left && o.calm(w.Span) {
				broken("a watch fails online", s.List.Query, w.End, fmt.Sprintf("got %d from %d", w.Code, w.From))
			}
		}
	}
}
