// Package discovery keeps the node's copy of the apiserver's discovery documents, its
// version and its token issuer's documents. It is complete before anyone has asked for it,
// and follows the cloud's notices, so that a read does not have to wait for the link.
package discovery

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/cache"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
)

const (
	// refreshWait is how long a read waits for the first refresh on a connection.
	refreshWait = 2 * time.Second
	// arrivalWait is how long a read waits for the copy to get what the apiserver has.
	arrivalWait = 10 * time.Second
	// The cloud may never get a slow aggregated API's document. After a wait in vain, its reads go unheld for missedTime.
	missedTime = time.Hour
	maxMissed  = 256
)

// Cache is the copy.
type Cache struct {
	store     *store.Store
	uplink    *uplink.Uplink
	documents atomic.Pointer[documents]
	refreshes *refreshes
	freshness *freshness
	writes    *writes
	// missed has the paths of the documents that a read has awaited in vain.
	missed *cache.LRUExpireCache
}

// New loads the stored copy. lastOnline is when the node last heard from the cloud before it started.
func New(s *store.Store, u *uplink.Uplink, lastOnline time.Time) *Cache {
	c := &Cache{
		store: s, uplink: u, refreshes: newRefreshes(), freshness: newFreshness(lastOnline),
		writes: &writes{}, missed: cache.NewLRUExpireCache(maxMissed),
	}
	c.documents.Store(load(s))
	return c
}

// Get returns a document, or nil.
func (c *Cache) Get(path, contentType string) []byte {
	return c.documents.Load().byPath[pathKey{path, contentType}]
}

// Empty says whether the node has no copy.
func (c *Cache) Empty() bool { return len(c.documents.Load().byHash) == 0 }

// Lists says whether the cluster has a group version, whether or not the copy has its document.
func (c *Cache) Lists(gv schema.GroupVersion) bool {
	return slices.Contains(c.documents.Load().versionsOf(gv.Group), gv.Version)
}

// ClusterScoped says whether a resource is known to have its objects outside namespaces.
func (c *Cache) ClusterScoped(resource schema.GroupResource) bool {
	all := c.documents.Load()
	versions := all.serving(resource)
	return len(versions) > 0 && !all.entryOf(resource.WithVersion(versions[0])).Get("namespaced").Bool()
}

// CurrentAt is when the copy was last known to be current.
func (c *Cache) CurrentAt() time.Time {
	link, _ := c.uplink.State()
	return c.freshness.currentAt(link)
}

// Current says whether the copy can stand for the apiserver at a path. It waits for the
// link only on a new connection, and after a write through this node that may change that path.
func (c *Cache) Current(ctx context.Context, path string) bool {
	if !c.awaitFirstRefresh(ctx) {
		return false
	}
	if !c.writes.concern(path) {
		return true
	}
	return c.refreshUntil(ctx, func(all *documents) bool { return !c.writes.awaited(path, all) })
}

// Await refreshes the copy until it has a document, a refresh fails, or arrivalWait is over.
func (c *Cache) Await(ctx context.Context, path string) {
	has := func(all *documents) bool { return all.plain(path) != nil }
	link, _ := c.uplink.State()
	_, missed := c.missed.Get(path)
	if missed || has(c.documents.Load()) || c.freshness.on(link) == failed {
		return
	}
	if !c.refreshUntil(ctx, has) {
		c.missed.Add(path, struct{}{}, missedTime)
	}
}

// Expect hears of a write that the apiserver has taken, before its caller does.
func (c *Cache) Expect(change Change) {
	c.writes.add(change)
	c.refreshes.wantIn(publishTime)
}

// awaitFirstRefresh says whether the copy has been confirmed on this connection. With no copy, it waits for as long as the link lives.
func (c *Cache) awaitFirstRefresh(ctx context.Context) bool {
	if link, _ := c.uplink.State(); c.freshness.on(link) == confirmed {
		return true
	}
	ctx, done := c.uplink.Guard(ctx, 0)
	defer done()
	if !c.Empty() {
		ctx, done = context.WithTimeout(ctx, refreshWait)
		defer done()
	}
	for {
		refreshed := c.freshness.changed()
		link, changed := c.uplink.State()
		if state := c.freshness.on(link); state != unconfirmed || link.Cluster == uplink.ClusterDown {
			return state == confirmed
		}
		select {
		case <-refreshed:
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// refreshUntil says whether a refresh that began after the call has left the copy as wanted.
func (c *Cache) refreshUntil(ctx context.Context, wanted func(*documents) bool) bool {
	ctx, done := c.uplink.Guard(ctx, 0)
	defer done()
	ctx, cancel := context.WithTimeout(ctx, arrivalWait)
	defer cancel()
	for c.refreshes.await(ctx) == nil {
		if wanted(c.documents.Load()) {
			return true
		}
	}
	return false
}
