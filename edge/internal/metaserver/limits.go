package metaserver

import (
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// maxHeader bounds a request's URI and headers. Up to MaxHeaderBytes, the refusal is a Status.
	maxHeader = 256 << 10
	// MaxHeaderBytes is what a server reads of them at all.
	MaxHeaderBytes = 2 << 20
	// maxBodies bounds the bodies of all callers' requests together, and maxStrangerBodies those of unknown tokens.
	maxBodies, maxStrangerBodies = 32 << 20, 16 << 20
	// The kubelet has these beside the others'.
	maxKubeletBodies, maxKubeletWatches = 8 << 20, 2048
	// A get or list of over smallAnswer needs a turn while it is written, and waits turnWait for that.
	smallAnswer, maxAnswers, maxAnswersEach = 8 << 10, 128, 16
	turnWait                                = 20 * time.Second
)

func headerSize(r *http.Request) int {
	size := len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			size += len(name) + len(value)
		}
	}
	return size
}

// meteredBody counts a body as it comes, so that a slow sender holds no more than it has sent.
type meteredBody struct {
	io.ReadCloser
	total       *atomic.Int64
	limit, read int64
}

func (m *meteredBody) Read(into []byte) (int, error) {
	n, err := m.ReadCloser.Read(into)
	m.read += int64(n)
	if m.total.Add(int64(n)) > m.limit {
		return n, protocol.TooMany.Because(fmt.Sprintf("this node is forwarding %d bytes of request bodies already", m.limit))
	}
	return n, err
}

func (m *meteredBody) release() { m.total.Add(-m.read) }

// refusalLog keeps a caller that retries in a loop from filling a small disk with its refusals.
type refusalLog struct{ limiter *rate.Limiter }

func newRefusalLog() refusalLog { return refusalLog{rate.NewLimiter(5, 200)} }

func (l refusalLog) level() klog.Level {
	if l.limiter.Allow() {
		return 0
	}
	return 2
}
