package promise

import (
	"fmt"
	"slices"
)

const (
	// readExtra is what a read may cost beyond twice its answer.
	readExtra = 256_000
	// A view that nobody reads is followed for at most followBytes and a followShare of its JSON.
	followBytes, followShare = 240 << 10, 32
	// These are generous figures for the protocol itself.
	requestBytes, eventBytes, bytesPerSecond = 2000, 200, 100
	// choreBytes is for what a node does now and then, such as asking for a certificate.
	choreBytes = 16_000
)

// checkThrifty: the link carries no more than the node's clients have asked for.
func checkThrifty(o *oracle, broken report) {
	for _, bill := range o.Bills {
		reading, watching, idling := o.readAllowance(bill), o.watchAllowance(bill), o.idleAllowance(bill)
		if bill.Bytes <= reading+watching+idling {
			continue
		}
		rule := "a read costs the link too much"
		if reading == 0 {
			rule = "what nobody reads costs the link too much"
		}
		broken(rule, Query{Node: bill.Node}, bill.End, fmt.Sprintf("%d bytes in %s, of which reads account for %d, watches for %d, and views without readers for %d",
			bill.Bytes, bill.length(), reading, watching, idling))
	}
}

func (o *oracle) readAllowance(bill Bill) (bytes int64) {
	for _, r := range o.Reads {
		if r.Node == bill.Node && r.overlaps(bill.Span) {
			bytes += 2*int64(r.Bytes) + readExtra
		}
	}
	return bytes
}

func (o *oracle) watchAllowance(bill Bill) (bytes int64) {
	for _, s := range o.Sessions {
		for _, w := range s.Watches {
			if s.List.Node != bill.Node || !w.overlaps(bill.Span) {
				continue
			}
			bytes += requestBytes
			for _, e := range w.Events {
				if bill.contains(instant(e.At)) {
					bytes += 2*int64(e.Bytes) + eventBytes
				}
			}
		}
	}
	return bytes
}

// idleAllowance is for the link itself, and for the views that earlier reads have left behind.
func (o *oracle) idleAllowance(bill Bill) int64 {
	bytes := choreBytes + int64(bill.length().Seconds())*bytesPerSecond
	settings := o.Nodes[bill.Node]
	// Resyncs are spread over their period.
	if bill.End > settings.ResyncPeriod/2 {
		bytes += settings.RefreshBudget
	}
	if !slices.ContainsFunc(o.changes, func(c Change) bool { return c.overlaps(bill.Span) }) {
		return bytes
	}
	views := map[Query]bool{}
	for _, r := range o.Reads {
		if r.Node == bill.Node && r.Start < bill.End && !o.watched(r.Query, bill.Span) {
			views[Query{Scope: r.Scope, Form: min(r.Form, Metadata)}] = true
		}
	}
	return bytes + int64(len(views))*(followBytes+o.largest/followShare)
}
