package main

import (
	"fmt"
	"slices"

	"github.com/metarelay/metarelay/edge/internal/usage"
)

// shownRows is how many of a table's largest are printed. The JSON has all.
const shownRows = 12

// bytesOf uses the units of a bill.
func bytesOf(count int64) string {
	switch bytes := float64(count); {
	case bytes >= 1e9:
		return fmt.Sprintf("%.2f GB", bytes/1e9)
	case bytes >= 1e6:
		return fmt.Sprintf("%.1f MB", bytes/1e6)
	case bytes >= 1e3:
		return fmt.Sprintf("%.1f kB", bytes/1e3)
	}
	return fmt.Sprint(count, " B")
}

func usageRows(r *usage.Report) [][]string {
	if r == nil || r.Month.Bytes == 0 {
		return nil
	}
	return slices.Concat(
		tableRows("LINK USE BY VIEW", r.Today.ByView, r.Month.ByView, readable),
		tableRows("LINK USE BY CALLER", r.Today.ByCaller, r.Month.ByCaller, shortened),
	)
}

// tableRows has the month's largest, and today's, which may be new.
func tableRows(title string, today, month usage.Table, show func(name string) string) [][]string {
	largest := func(t usage.Table) []string { return t.Names()[:min(len(t), shownRows)] }
	shown := largest(month)
	for _, name := range largest(today) {
		if !slices.Contains(shown, name) {
			shown = append(shown, name)
		}
	}
	rows := [][]string{nil, {title, "TODAY", "MONTH"}}
	for _, name := range shown {
		rows = append(rows, []string{show(name), bytesOf(today[name]), bytesOf(max(month[name], today[name]))})
	}
	rest := func(t usage.Table) (bytes int64) {
		for name := range t {
			if !slices.Contains(shown, name) {
				bytes += t[name]
			}
		}
		return bytes
	}
	if rest(month) > 0 {
		rows = append(rows, []string{"(the rest)", bytesOf(rest(today)), bytesOf(rest(month))})
	}
	return rows
}
