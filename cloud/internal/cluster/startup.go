package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

// How long a failing /readyz counts as a start that is still under way. Some checks
// fail for good on an apiserver that serves, as informer-sync does over one unreadable Secret.
const (
	informerGrace = 10 * time.Second
	hookGrace     = 30 * time.Second
	// authorizerGrace is for the informers that the authorizers themselves read, which are slow in a large cluster.
	authorizerGrace = 5 * time.Minute

	readyFor = time.Second
)

var authorizerInformers = regexp.MustCompile(`\*v1\.((Cluster)?Role(Binding)?|Pod|Node)\b`)

// startup is what is known of whether the apiserver is still starting.
type startup struct {
	asking singleflight.Group

	mu sync.Mutex
	// unreadySince is zero unless /readyz has failed each time since then.
	unreadySince time.Time
	believedAt   time.Time
}

// Ready says whether the apiserver's "no" can be believed. While it starts, it
// denies rights that exist and misses resources that exist. Ask before the
// question whose answer is to be believed.
func (c *Cluster) Ready(ctx context.Context) error {
	if c.startup.believed() {
		return nil
	}
	select {
	case answer := <-c.startup.asking.DoChan("", func() (any, error) { return nil, c.askReady(context.WithoutCancel(ctx)) }):
		return answer.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Cluster) askReady(ctx context.Context) error {
	answer, err := c.prober.get(ctx, "/readyz")
	var grace time.Duration
	switch {
	case errors.Is(err, context.DeadlineExceeded) || answer.fromBalancer():
		grace = informerGrace
	case err != nil:
		c.startup.reset()
		return fmt.Errorf("the apiserver at %s is not available: %w", c.Config.Host, err)
	case answer.code == http.StatusInternalServerError:
		grace = c.graceOf(ctx, answer.body)
	}
	if c.startup.within(grace) {
		return fmt.Errorf("the apiserver at %s is not ready", c.Config.Host)
	}
	return nil
}

// graceOf returns 0 unless a check that belongs to the start has failed.
func (c *Cluster) graceOf(ctx context.Context, checks string) (grace time.Duration) {
	if strings.Contains(checks, "[-]informer-sync ") {
		grace = informerGrace
		// A cloud that may not ask which informers they are has only the short grace.
		if detail, err := c.prober.get(ctx, "/readyz/informer-sync"); err == nil && authorizerInformers.MatchString(detail.body) {
			grace = authorizerGrace
		}
	}
	if strings.Contains(checks, "[-]poststarthook/") {
		grace = max(grace, hookGrace)
	}
	return grace
}

func (s *startup) believed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return time.Since(s.believedAt) < readyFor
}

// within records a look at /readyz, and says whether its failure is younger than its grace.
func (s *startup) within(grace time.Duration) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case grace == 0:
		s.unreadySince = time.Time{}
	case s.unreadySince.IsZero():
		s.unreadySince = time.Now()
		return true
	case time.Since(s.unreadySince) < grace:
		return true
	}
	s.believedAt = time.Now()
	return false
}

// reset is for when the apiserver has gone: the next one starts afresh.
func (s *startup) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unreadySince = time.Time{}
	s.believedAt = time.Time{}
}
