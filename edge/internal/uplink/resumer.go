package uplink

import (
	"slices"
	"sync"
	"time"

	"github.com/metarelay/metarelay/internal/resume"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// Opening frames are gathered until none has come for resumeQuiet, and for resumeWait at most.
	resumeQuiet, resumeWait = 25 * time.Millisecond, 500 * time.Millisecond
	// One Resume has at most so many of them, or so many bytes.
	resumeOpenings, resumeBytes = 4096, 2 << 20
)

// resumer gathers the openings of one connection that nobody waits for, or that come in a crowd, as they do when it begins.
type resumer struct {
	// Fixed.
	// send queues a frame on the one stream that all Resumes take, so that they keep their order.
	send func(frame protocol.Encoded, within time.Duration)

	mu      sync.Mutex
	waiting []resume.Opening
	bytes   int
	since   time.Time
	due     *time.Timer
}

func (r *resumer) open(opening resume.Opening) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.waiting) == resumeOpenings || r.bytes+opening.Size > resumeBytes {
		r.flush()
	}
	if r.since.IsZero() {
		r.since = time.Now()
	}
	r.waiting = append(r.waiting, opening)
	r.bytes += opening.Size
	if r.due == nil {
		r.due = time.AfterFunc(resumeQuiet, r.flushDue)
	}
	r.due.Reset(min(resumeQuiet, resumeWait-time.Since(r.since)))
}

func (r *resumer) flushDue() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.flush()
}

// flush needs mu held.
func (r *resumer) flush() {
	if len(r.waiting) > 0 {
		r.send(protocol.Encode(resume.Pack(r.waiting)), 0)
	}
	r.waiting, r.bytes, r.since = nil, 0, time.Time{}
}

// cancel is for a stream that the cloud may not have heard of yet.
func (r *resumer) cancel(stream uint64, within time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if i := slices.IndexFunc(r.waiting, func(o resume.Opening) bool { return o.Stream == stream }); i >= 0 {
		r.waiting = slices.Delete(r.waiting, i, i+1)
		return
	}
	r.send(protocol.Encode(&protocol.Resume{Cancels: []uint64{stream}}), within)
}
