package bench

import (
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
	"time"
)

// row is one measurement.
type row struct {
	work, relay, baseline, target string
	// margin is above 1 where the target is met, by that factor, and 0 where there is no target.
	margin float64
}

func (r row) verdict() string {
	switch {
	case r.margin == 0:
		return ""
	case r.margin >= 1:
		return "met"
	}
	return "MISSED"
}

func (b *bench) report(rows ...row) {
	b.rows = append(b.rows, rows...)
	for _, r := range rows {
		fmt.Printf("    %s: %s  (baseline: %s; target: %s) %s\n", r.work, r.relay, r.baseline, r.target, r.verdict())
	}
}

func (b *bench) say(what string) { fmt.Printf("[%4.0fs] %s\n", time.Since(b.began).Seconds(), what) }

func table(rows []row) string {
	text := "| Work | metarelay | Baseline | Target | |\n|---|---|---|---|---|\n"
	for _, r := range rows {
		text += fmt.Sprintf("| %s | %s | %s | %s | %s |\n", r.work, r.relay, r.baseline, r.target, r.verdict())
	}
	return text
}

// chart draws each margin as a bar from the target's line, on a logarithmic scale.
func chart(rows []row) string {
	rows = slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return r.margin == 0 })
	const top, pitch, line, perDoubling = 56, 22, 560, 48
	var svg strings.Builder
	bottom := top + pitch*len(rows)
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 %d" font-family="sans-serif" font-size="12"><rect width="100%%" height="100%%" fill="#fff"/>`+"\n", bottom+12)
	fmt.Fprint(&svg, `<text x="10" y="22" font-size="15" font-weight="bold">How many times better than its target each figure is</text>`+"\n")
	for i, r := range rows {
		y, length, color := top+pitch*i, perDoubling*math.Log2(min(max(r.margin, 0.25), 16)), "#2a7ab0"
		if r.margin < 1 {
			color = "#c8501e"
		}
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%.0f" y="%d" width="%.0f" height="14" fill="%s"/><text x="%.0f" y="%[2]d">%.2[9]f×</text>`+"\n",
			line-2*perDoubling-8, y+12, html.EscapeString(r.work), line+min(length, 0), y+1, math.Abs(length), color, line+max(length, 0)+6, r.margin)
	}
	fmt.Fprintf(&svg, `<path d="M%d %dV%d" stroke="#333"/><text x="%[1]d" y="%[4]d" text-anchor="middle">target</text></svg>`+"\n", line, top-6, bottom, top-10)
	return svg.String()
}

func quantile(samples []time.Duration, q float64) time.Duration {
	return slices.Sorted(slices.Values(samples))[int(q*float64(len(samples)-1))]
}

func ms(d time.Duration) string { return fmt.Sprintf("%.1f ms", d.Seconds()*1000) }

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}
