package metaserver

import (
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// watchCounts bounds the open watches.
type watchCounts struct {
	gauge prometheus.Gauge

	mu       sync.Mutex
	total    int
	byCaller map[string]int
}

// admitWatch counts a watch until done is called.
func (c *call) admitWatch() (done func(), err error) {
	w, user := c.watches, c.user
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byCaller[user] >= c.MaxWatchesPerCaller {
		return nil, protocol.TooMany.Because(fmt.Sprintf("this caller has %d watches open (--max-watches-per-caller)", w.byCaller[user]))
	}
	if w.total >= c.MaxWatches {
		return nil, protocol.TooMany.Because(fmt.Sprintf("this node has %d watches open (--max-watches)", w.total))
	}
	w.add(user, 1)
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.add(user, -1)
	}, nil
}

func (w *watchCounts) add(user string, n int) {
	w.total += n
	w.gauge.Set(float64(w.total))
	if w.byCaller[user] += n; w.byCaller[user] == 0 {
		delete(w.byCaller, user)
	}
}

// refusalLog keeps a caller that retries in a loop from filling a small disk with its refusals.
type refusalLog struct{ limiter *rate.Limiter }

func newRefusalLog() refusalLog { return refusalLog{rate.NewLimiter(5, 200)} }

func (l refusalLog) level() klog.Level {
	if l.limiter.Allow() {
		return 0
	}
	return 2
}
