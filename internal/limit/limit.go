// Package limit keeps one client from using up what many share.
package limit

import (
	"sync"

	"golang.org/x/time/rate"
	"k8s.io/utils/lru"
)

// maxClients bounds the clients that are remembered. One that is forgotten starts afresh.
const maxClients = 1 << 14

// PerClient is a set of token buckets.
type PerClient struct {
	rate  rate.Limit
	burst int

	mu      sync.Mutex
	buckets *lru.Cache
}

// NewPerClient returns buckets with one rate, per second, and one size.
func NewPerClient(perSecond rate.Limit, burst int) *PerClient {
	return &PerClient{rate: perSecond, burst: burst, buckets: lru.New(maxClients)}
}

// For returns a client's bucket.
func (p *PerClient) For(client string) *rate.Limiter {
	p.mu.Lock()
	defer p.mu.Unlock()
	known, _ := p.buckets.Get(client)
	bucket, ok := known.(*rate.Limiter)
	if !ok {
		bucket = rate.NewLimiter(p.rate, p.burst)
		p.buckets.Add(client, bucket)
	}
	return bucket
}
