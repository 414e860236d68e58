package differential

import (
	"context"
	"errors"
	"time"

	"github.com/metarelay/metarelay/test/internal/api"
)

// slowReview is how long an edge waits for a review before it may answer by the offline rules.
const slowReview = 2 * time.Second

// session is one caller's part of a round. One goroutine uses it at a time.
type session struct {
	caller
	edge   api.Client
	oracle *oracle
	// online and offline are the requests to make with the link and without it.
	online, offline []request
}

// outcome is both servers' answers to one request, and what is wrong with the edge's.
type outcome struct {
	caller          caller
	request         request
	edge, apiserver Result
	violation       error
}

func (s *session) play(ctx context.Context, p phase) []outcome {
	requests, try := s.offline, s.checkDisclosure
	if p == online {
		requests, try = s.online, s.compare
	}
	var outcomes []outcome
	for _, r := range requests {
		outcomes = append(outcomes, try(ctx, r))
	}
	return outcomes
}

// checkDisclosure makes a request through the edge, and checks that the caller may have what comes back.
func (s *session) checkDisclosure(ctx context.Context, r request) outcome {
	edge := read(ctx, s.edge, r)
	leak := NoLeak(edge, func(o Object) bool { return s.oracle.readable(ctx, r.resource, o) })
	return outcome{s.caller, r, edge, s.oracle.ask(ctx, r), errors.Join(leak, Answered(edge))}
}

// compare also checks the answer against the apiserver's. On a busy machine, a plain watch may end before
// its initial events do, and a review may be slow. Only a difference that those can explain gets another try.
func (s *session) compare(ctx context.Context, r request) outcome {
	const tries = 3
	for try := 1; ; try++ {
		began := time.Now()
		o := s.checkDisclosure(ctx, r)
		if o.violation != nil {
			return o
		}
		o.violation = SameIfAllowed(o.edge, o.apiserver)
		cutShort := r.seconds != 0 && o.edge.Allowed()
		if o.violation == nil || try == tries || !cutShort && time.Since(began) < slowReview {
			return o
		}
		r.seconds *= 4
	}
}
