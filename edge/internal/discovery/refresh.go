package discovery

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// retries can be rare, because the cloud sends a notice when it can answer again.
var retries = wait.Backoff{Duration: 2 * time.Second, Factor: 2, Jitter: 0.2, Steps: math.MaxInt, Cap: time.Minute}

// refresh is one comparison with the cluster. Its result is set before done is closed.
type refresh struct {
	done chan struct{}
	err  error
}

// refreshes lets all who want a refresh at the same time share one.
type refreshes struct {
	// Fixed.
	wanted chan struct{}
	later  *time.Timer

	mu   sync.Mutex
	next *refresh
}

func newRefreshes() *refreshes {
	r := &refreshes{wanted: make(chan struct{}, 1), next: &refresh{done: make(chan struct{})}}
	r.later = time.AfterFunc(math.MaxInt64, r.want)
	return r
}

func (r *refreshes) want() {
	select {
	case r.wanted <- struct{}{}:
	default:
	}
}

// wantIn replaces the delay of an earlier call.
func (r *refreshes) wantIn(delay time.Duration) { r.later.Reset(delay) }

// await returns the result of a refresh that begins after the call.
func (r *refreshes) await(ctx context.Context) error {
	r.mu.Lock()
	next := r.next
	r.want()
	r.mu.Unlock()
	select {
	case <-next.done:
		return next.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// begin returns the refresh that serves all who have asked so far.
func (r *refreshes) begin() *refresh {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.wanted:
	default:
	}
	begun := r.next
	r.next = &refresh{done: make(chan struct{})}
	return begun
}

// Run refreshes the copy on each connection, on the cloud's notice and after writes, until ctx ends.
func (c *Cache) Run(ctx context.Context) error {
	defer c.refreshes.later.Stop()
	backoff, differs := retries, false
	for ctx.Err() == nil {
		link, changed := c.uplink.State()
		_, announced := c.uplink.Documents.Latest()
		var retry <-chan time.Time
		if err := c.refresh(ctx, link, differs); err == nil || !link.Reaches() {
			backoff = retries
		} else {
			klog.V(1).InfoS("Cannot refresh discovery", "cause", err.Error())
			retry = time.After(backoff.Step())
		}
		differs = c.awaitReason(ctx, changed, announced, retry)
	}
	return nil
}

func (c *Cache) refresh(ctx context.Context, link uplink.State, differs bool) error {
	r, began := c.refreshes.begin(), time.Now()
	defer close(r.done)
	if !link.Reaches() {
		c.freshness.move(unconfirmed, link.Session, link)
		r.err = uplink.ErrOffline
		return r.err
	}
	r.err = c.fetch(ctx, differs || c.Empty() || c.writes.awaited("/apis", c.documents.Load()))
	now, _ := c.uplink.State()
	if r.err != nil {
		c.freshness.move(failed, link.Session, now)
		return r.err
	}
	c.writes.retire(began, c.documents.Load())
	c.freshness.move(confirmed, link.Session, now)
	return nil
}

// awaitReason says whether the cloud has told of other documents than the copy's.
func (c *Cache) awaitReason(ctx context.Context, changed, announced <-chan struct{}, retry <-chan time.Time) (differs bool) {
	for {
		select {
		case <-announced:
			var notice *protocol.Documents
			notice, announced = c.uplink.Documents.Latest()
			if differs = notice.Sum != c.documents.Load().sum; !differs && retry == nil {
				continue
			}
		case <-ctx.Done():
		case <-changed:
		case <-retry:
		case <-c.refreshes.wanted:
		}
		return differs
	}
}

// fetch compares sums first, unless they are likely to differ. Nothing else changes the documents.
func (c *Cache) fetch(ctx context.Context, differs bool) error {
	held := c.documents.Load()
	if !differs {
		answer, err := uplink.Call[*protocol.Documents](ctx, c.uplink, &protocol.Discover{})
		if err != nil || answer.Sum == held.sum {
			return err
		}
	}
	have := slices.AppendSeq(protocol.Hashes{}, maps.Keys(held.byHash))
	answer, err := uplink.Call[*protocol.Documents](ctx, c.uplink, &protocol.Discover{Have: &have})
	if err == nil && answer.Sum != held.sum {
		c.documents.Store(held.save(c.store, answer))
	}
	return err
}
