package usage

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"
)

const (
	dayLayout, monthLayout = time.DateOnly, "2006-01"
	// A table that grows to maxRows keeps its largest keptRows, and the rest as one.
	maxRows, keptRows = 400, 300
	maxName           = 200
	others            = "(others)"
)

// Report is a part of `metarelay-edge status`. Its JSON is a public format.
type Report struct {
	Today Period `json:"today"`
	Month Period `json:"month"`
}

// Period is a day or a month, in UTC.
type Period struct {
	Date string `json:"date"`
	// Bytes are IP bytes, in both directions. Each table adds up to them.
	Bytes    int64 `json:"bytes"`
	ByView   Table `json:"byView,omitempty"`
	ByCaller Table `json:"byCaller,omitempty"`
}

// Table has bytes by name.
type Table map[string]int64

// Names returns them, those with the most bytes first.
func (t Table) Names() []string {
	return slices.SortedFunc(maps.Keys(t), func(a, b string) int { return cmp.Or(cmp.Compare(t[b], t[a]), cmp.Compare(a, b)) })
}

func (t Table) with(name string, bytes int64) Table {
	if t == nil {
		t = Table{}
	}
	t[fmt.Sprintf("%.*s", maxName, strings.ToValidUTF8(name, "?"))] += bytes
	if len(t) < maxRows {
		return t
	}
	var rest int64
	for _, small := range t.Names()[keptRows:] {
		rest += t[small]
		delete(t, small)
	}
	t[others] += rest
	return t
}

func (p *Period) add(account Account, bytes int64) {
	p.Bytes += bytes
	p.ByView = p.ByView.with(account.Use, bytes)
	p.ByCaller = p.ByCaller.with(account.Caller, bytes)
}

// moveTo keeps what was counted before any date was known.
func (p *Period) moveTo(date string) {
	if p.Date != "" && p.Date != date {
		*p = Period{}
	}
	p.Date = date
}

func (p *Period) absorb(other Period) {
	p.Bytes += other.Bytes
	for name, bytes := range other.ByView {
		p.ByView = p.ByView.with(name, bytes)
	}
	for name, bytes := range other.ByCaller {
		p.ByCaller = p.ByCaller.with(name, bytes)
	}
}

// tally counts one kind of period. Only a clock that is sure ends one.
type tally struct {
	Period
	// Next has what comes while a clock that is not sure says that the period is over.
	Next Period `json:"next,omitzero"`
}

func (t *tally) moveTo(date string, sure bool) {
	switch {
	case sure:
		t.Period.moveTo(date)
		t.absorb(t.Next)
		t.Next = Period{}
	case t.Date != "" && t.Date < date:
		t.Next.moveTo(date)
	}
}

// at returns the period that a date counts in.
func (t *tally) at(date string) *Period {
	if t.Next.Date == date {
		return &t.Next
	}
	return &t.Period
}

func (t *tally) report(date string) Period {
	p := t.at(date)
	return Period{cmp.Or(p.Date, date), p.Bytes, maps.Clone(p.ByView), maps.Clone(p.ByCaller)}
}

// counts is what is stored.
type counts struct {
	Day   tally `json:"day"`
	Month tally `json:"month"`
	// day and month are the present ones.
	day, month string
}

func (c *counts) moveTo(now time.Time, sure bool) {
	c.day, c.month = now.UTC().Format(dayLayout), now.UTC().Format(monthLayout)
	c.Day.moveTo(c.day, sure)
	c.Month.moveTo(c.month, sure)
}

func (c *counts) add(account Account, bytes int64) {
	c.Day.at(c.day).add(account, bytes)
	c.Month.at(c.month).add(account, bytes)
}

func (c *counts) report() Report {
	return Report{Today: c.Day.report(c.day), Month: c.Month.report(c.month)}
}
