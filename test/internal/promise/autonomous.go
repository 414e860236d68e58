package promise

import (
	"fmt"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/fields"
)

const (
	// hangTime is how long a node may keep a read waiting.
	hangTime = time.Minute
	// writeWait is how long a write waits for an awake view before it marks the view as missing it.
	writeWait = 5 * time.Second
	// viewPatience is how long a read waits for a view that is behind before it is forwarded.
	viewPatience = 4 * time.Second
	// cheapRefresh is half of what a write may spend on a dormant view, besides twice its object. The rest is for the protocol.
	cheapRefresh = 2 << 10
	// smallCollection is what a table may fetch to have it offline.
	smallCollection = 200_000
	// resyncTime is how long the cloud may take to follow the cluster again after a fault.
	resyncTime = 10 * time.Second
	// openTime is how long a view may take to open after a forwarded answer.
	openTime = 2 * time.Second
)

// checkAutonomous: a running node answers what it has answered before, but for the excuses below.
func checkAutonomous(o *oracle, broken report) {
	served := map[Query][]Read{}
	for _, r := range o.Reads {
		if r.Answered() && o.held(r) {
			served[r.Query] = append(served[r.Query], r)
		}
		if !failed(r) || o.tight(r.Node) {
			continue
		}
		for _, last := range slices.Backward(served[r.Query]) {
			if last.End > r.Start {
				continue
			}
			if !o.excused(last, r) {
				broken("a node refuses what it has served", r.Query, r.End, fmt.Sprintf("got %s, and at %s %s", r.outcome(), clock(last.End), last.outcome()))
			}
			break
		}
	}
}

// failed leaves out a node that was dead, and a later page that no server has any more.
func failed(r Read) bool {
	switch {
	case r.Answered() || r.Unfinished:
		return false
	case r.Code == 0:
		return r.length() > hangTime
	}
	return r.Pages < 2 || r.Code != http.StatusGone && !r.Forwarded
}

// held says whether an answer obliges the node to have the data from then on.
func (o *oracle) held(r Read) bool {
	if !r.Forwarded {
		return true
	}
	return (r.Form != Table || o.largest < smallCollection) && o.calm(Span{r.Start, r.End + openTime})
}

func (o *oracle) excused(last, r Read) bool {
	// The right to read a view goes with it.
	if o.emptyAndUnread(last, r) {
		return true
	}
	return r.Code == http.StatusServiceUnavailable && !o.calm(r.Span) && (o.missesWrite(last, r) || o.outrun(last, r) || o.outrunByWatch(last, r))
}

// emptyAndUnread: an empty view that nobody reads for two resync periods goes away.
func (o *oracle) emptyAndUnread(last, r Read) bool {
	if r.End-last.Start < 2*o.Nodes[r.Node].ResyncPeriod {
		return false
	}
	t := o.timeline(r.Query)
	from := t.windows(last)[0].from
	return len(t.state(from)) == 0 || slices.ContainsFunc(t.after(from).upTo(o.versionBy(r.End)), func(s step) bool { return len(t.state(s.Version)) == 0 })
}

// missesWrite: the node may have marked the view as missing a write, because catching up took too long, cost too much or failed.
func (o *oracle) missesWrite(last, r Read) bool {
	return slices.ContainsFunc(o.Writes, func(w Write) bool {
		// A node may die between the mark and its answer.
		answered := w.Acknowledged() || w.Code == 0
		if w.Node != r.Node || !answered || !w.overlaps(Span{last.Start, r.End}) || !r.mayHold(w.Name) {
			return false
		}
		return w.length() >= writeWait || !o.watched(r.Query, w.Span) && o.costly(last, w) || o.clusterFailedDuring(w)
	})
}

// clusterFailedDuring says that the apiserver may have taken a write, and not let a view catch up with it.
func (o *oracle) clusterFailedDuring(w Write) bool {
	begins := slices.ContainsFunc(o.Faults, func(f Fault) bool { return f.Node == "" && w.Start <= f.Start && f.Start <= w.End })
	return begins || o.stillInTrouble(w.Start)
}

// mayHold is false only if the scope rules a name out.
func (s Scope) mayHold(name string) bool {
	return !slices.ContainsFunc(fields.ParseSelectorOrDie(s.Fields).Requirements(), func(term fields.Requirement) bool {
		return term.Field == "metadata.name" && (term.Value == name) == (term.Operator == "!=")
	})
}

// costly says whether a view that has slept since an answer may have more to fetch than a write pays for.
// That view may be wider than the answer, so all of the collection counts.
func (o *oracle) costly(last Read, w Write) bool {
	from := max(last.Version, o.timeline(last.Query).windows(last)[0].from)
	missed, own := 0, o.versionOf(w)
	for _, c := range o.changes[o.after(from):] {
		if c.Start > w.End || missed > cheapRefresh {
			break
		}
		if c.Version != own {
			missed += len(c.Object)
		}
	}
	return missed > cheapRefresh
}

// outrun: the apiserver may have given an answer that the view has not reached. That happens with
// --consistent-reads, when a read has waited in vain for a view that misses a write, and while the cloud cannot follow the cluster.
func (o *oracle) outrun(last, r Read) bool {
	const forwardedAfter = time.Second
	return slices.ContainsFunc(o.Reads, func(other Read) bool {
		if other.Node != r.Node || !other.overlaps(Span{last.Start, r.End}) {
			return false
		}
		// A node may die between the mark and its answer.
		died := other.Code == 0 && other.length() > 0
		if o.Nodes[r.Node].ConsistentReads {
			return other.Forwarded || died || other.length() >= forwardedAfter
		}
		glance := other.Form == Table || other.Limit > 0
		unsynced := o.clusterFaultTime(Span{other.Start - resyncTime, other.End}) > 0
		return (other.Forwarded || died) && (unsynced || !glance && other.length() >= viewPatience)
	})
}

// outrunByWatch: a diverted watch may have shown a change that a view has not reached, which answers both it and the read.
func (o *oracle) outrunByWatch(last, r Read) bool {
	since := Span{last.Start, r.End}
	ahead := func(e Event) bool { return e.IsChange() && since.contains(instant(e.At)) && o.stillInTrouble(e.At) }
	return slices.ContainsFunc(o.Sessions, func(s *Session) bool {
		return s.List.Node == r.Node && slices.ContainsFunc(s.Watches, func(w *Watch) bool { return slices.ContainsFunc(w.Events, ahead) })
	})
}

// longTrouble says that by a time the cloud may have been unable to follow the cluster for longer than watches and writes wait.
func (o *oracle) longTrouble(by time.Duration) bool {
	const briefTrouble = 15 * time.Second
	return o.clusterFaultTime(Span{by - 2*time.Minute, by}) >= briefTrouble
}

// stillInTrouble says that such a trouble may not be over at a time.
func (o *oracle) stillInTrouble(at time.Duration) bool {
	return o.longTrouble(at) && o.clusterFaultTime(Span{at - resyncTime, at}) > 0
}

// clusterFaultTime is how much of a span faults of the cloud or the cluster have taken.
func (o *oracle) clusterFaultTime(within Span) (total time.Duration) {
	for _, f := range o.Faults {
		if f.Node == "" && f.overlaps(within) {
			total += min(f.End, within.End) - max(f.Start, within.Start)
		}
	}
	return total
}
