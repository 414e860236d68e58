package promise

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"time"
)

// entry is one line of a history.
type entry struct {
	at   time.Duration
	text string
}

// Explain writes what led to a violation: the last lines of each kind that concern its node and its scope.
func (h *History) Explain(to io.Writer, v Violation) {
	const linesOfAKind = 14
	fmt.Fprintf(to, "%v\nThe node has %+v\n", v, h.Nodes[v.Query.Node])
	sameNode := func(node string) bool { return node == "" || node == v.Query.Node }
	sameScope := func(q Query) bool { return q.Node == v.Query.Node && q.Scope == v.Query.Scope }
	sameQuery := func(q Query) bool { return q == v.Query }
	otherQuery := func(q Query) bool { return q.Node == v.Query.Node && q != v.Query }
	var shown []entry
	for _, kind := range [][]entry{
		h.faultEntries(sameNode), h.changeEntries(), h.writeEntries(sameNode), h.readEntries(sameQuery), h.readEntries(otherQuery), h.watchEntries(sameScope),
	} {
		kind = slices.DeleteFunc(inOrder(kind), func(e entry) bool { return e.at > v.At })
		shown = append(shown, kind[max(len(kind)-linesOfAKind, 0):]...)
	}
	writeEntries(to, shown)
}

// Dump writes all of a history.
func (h *History) Dump(to io.Writer) {
	everyNode, everyQuery := func(string) bool { return true }, func(Query) bool { return true }
	writeEntries(to, slices.Concat(h.faultEntries(everyNode), h.changeEntries(), h.writeEntries(everyNode), h.readEntries(everyQuery), h.watchEntries(everyQuery)))
}

func inOrder(entries []entry) []entry {
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(a.at, b.at) })
	return entries
}

func writeEntries(to io.Writer, entries []entry) {
	for _, e := range inOrder(entries) {
		fmt.Fprintln(to, clock(e.at), e.text)
	}
}

func (h *History) faultEntries(wanted func(node string) bool) (entries []entry) {
	for _, f := range h.Faults {
		if wanted(f.Node) {
			entries = append(entries, entry{f.Start, fmt.Sprintf("FAULT   %s (%s) until %s", f.Name, cmp.Or(f.Node, "shared"), clock(f.End))})
		}
	}
	for _, c := range h.Calms {
		entries = append(entries, entry{c.Start, fmt.Sprintf("CALM    from version %d to %d, until %s", c.From, c.To, clock(c.End))})
	}
	return entries
}

func (h *History) changeEntries() (entries []entry) {
	for _, c := range newOracle(h).changes {
		entries = append(entries, entry{c.End, fmt.Sprintf("cluster %v %s, %d bytes", c.Event, c.Get("metadata.labels").Raw, len(c.Object))})
	}
	return entries
}

func (h *History) writeEntries(wanted func(node string) bool) (entries []entry) {
	for _, w := range h.Writes {
		if w.Node != "" && wanted(w.Node) {
			entries = append(entries, entry{w.End, fmt.Sprintf("write   (node %s) %s %s, since %s: %d at %d", w.Node, w.Method, w.Name, clock(w.Start), w.Code, w.Version)})
		}
	}
	return entries
}

func (h *History) readEntries(wanted func(Query) bool) (entries []entry) {
	for _, r := range h.Reads {
		if wanted(r.Query) {
			entries = append(entries, entry{r.End, fmt.Sprintf("read    %v since %s: %s", r.Query, clock(r.Start), r.outcome())})
		}
	}
	return entries
}

func (h *History) watchEntries(wanted func(Query) bool) (entries []entry) {
	for i, s := range h.Sessions {
		if !wanted(s.List.Query) {
			continue
		}
		name := fmt.Sprintf("watch   #%d %v", i, s.List.Query)
		for _, w := range s.Watches {
			entries = append(entries, entry{w.Start, fmt.Sprintf("%s from %d, bookmarks %t: %d, forwarded %t, until %s, client left %t",
				name, w.From, s.Bookmarks, w.Code, w.Forwarded, clock(w.End), w.Left)})
			for _, e := range w.Events {
				entries = append(entries, entry{e.At, fmt.Sprint(name, " ", e)})
			}
		}
	}
	return entries
}
