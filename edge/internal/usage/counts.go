package usage

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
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
	t[fmt.Sprintf("%.*s", maxName, name)] += bytes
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

// at returns a copy, or nothing if the period is over.
func (p *Period) at(date string) Period {
	if p.Date != "" && p.Date < date {
		return Period{Date: date}
	}
	return Period{cmp.Or(p.Date, date), p.Bytes, maps.Clone(p.ByView), maps.Clone(p.ByCaller)}
}

// counts is what is stored.
type counts struct {
	Day   Period `json:"day"`
	Month Period `json:"month"`
}

func (c *counts) moveTo(now time.Time) {
	c.Day.moveTo(now.UTC().Format(dayLayout))
	c.Month.moveTo(now.UTC().Format(monthLayout))
}

func (c *counts) report(now time.Time) Report {
	return Report{Today: c.Day.at(now.UTC().Format(dayLayout)), Month: c.Month.at(now.UTC().Format(monthLayout))}
}
