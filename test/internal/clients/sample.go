package clients

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/metarelay/metarelay/test/internal/promise"
)

// Probe asks a bystander how old the view of its watcher is: in the metrics, and by a read.
func (r *Recorder) Probe(ctx context.Context, bystander *Node) {
	r.Sample(ctx, bystander)
	r.read(ctx, bystander, promise.Query{Node: bystander.Name, Scope: web}, allPages)
}

// Sample records a node's metrics, and says whether it is online with no stale view.
func (r *Recorder) Sample(ctx context.Context, n *Node) bool {
	start := r.Now()
	answer := n.Admin.Get(ctx, "/metrics")
	if !answer.OK() {
		return false
	}
	values := map[string]float64{}
	for line := range strings.Lines(string(answer.Body)) {
		if rest, ours := strings.CutPrefix(line, "metarelay_edge_"); ours {
			name, value, _ := strings.Cut(strings.TrimSpace(rest), " ")
			values[name], _ = strconv.ParseFloat(value, 64) // the format is fixed
		}
	}
	r.Record(func(h *promise.History, now time.Duration) {
		h.Samples = append(h.Samples, promise.Sample{
			Node: n.Name, Span: promise.Span{Start: start, End: now},
			ViewBytes: int64(values["view_bytes"]), MemoryBytes: int64(values["memory_bytes"]), Lag: time.Duration(values["lag_seconds"] * float64(time.Second)),
		})
	})
	return values["link_up"] == 1 && values[`views{state="stale"}`] == 0
}
