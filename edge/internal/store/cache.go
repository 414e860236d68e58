package store

import (
	"math"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// cachedOverhead is a cached item's place in the list and the map.
const cachedOverhead = 192

// Encoding names a form in which a body is cached.
type Encoding uint8

// JSON is the body as it is stored.
const (
	JSON Encoding = iota
	Protobuf
)

type cacheKey struct {
	digest   protocol.Digest
	encoding Encoding
}

type cached struct {
	// With a base, bytes is a delta from that.
	bytes []byte
	base  *cached
	// holders counts its place in the cache, and the deltas from it.
	holders int
	usedAt  int64
}

// cache keeps the bodies and encodings that were used last. When room is short, it keeps an object as a
// delta from the one before. Objects come in the order of their names, so that is often a sibling.
type cache struct {
	budget *memory.Budget

	mu       sync.Mutex
	items    *simplelru.LRU[cacheKey, *cached]
	siblings [Protobuf + 1]siblings
	// period counts the calls of age.
	period int64
}

func newCache(budget *memory.Budget) *cache {
	c := &cache{budget: budget}
	c.items, _ = simplelru.NewLRU(math.MaxInt, func(key cacheKey, item *cached) { // the size is valid
		c.siblings[key.encoding].forget(item)
		c.release(item)
	})
	return c
}

func (item *cached) cost() int64 { return int64(cap(item.bytes) + cachedOverhead) }

func (c *cache) hold(item *cached) {
	item.holders++
	if item.holders > 1 {
		return
	}
	c.budget.Cache.Add(item.cost())
	if item.base != nil {
		c.hold(item.base)
	}
}

func (c *cache) release(item *cached) {
	item.holders--
	if item.holders > 0 {
		return
	}
	c.budget.Cache.Add(-item.cost())
	if item.base != nil {
		c.release(item.base)
	}
}

// get makes a body that is kept as a delta in room, if that is not nil.
func (c *cache) get(key cacheKey, room *Room) []byte {
	item := c.use(key)
	switch {
	case item == nil:
		return nil
	case item.base == nil:
		return item.bytes
	}
	return room.apply(item.base.bytes, item.bytes)
}

func (c *cache) use(key cacheKey) *cached {
	c.mu.Lock()
	defer c.mu.Unlock()
	item, found := c.items.Get(key)
	if found {
		item.usedAt = c.period
	}
	return item
}

// has does not count as a use.
func (c *cache) has(digest protocol.Digest) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.items.Contains(cacheKey{digest, JSON}) || c.items.Contains(cacheKey{digest, Protobuf})
}

func (c *cache) put(key cacheKey, bytes []byte) {
	item := compact(bytes, c.baseFor(key, len(bytes)))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.items.Contains(key) || item.cost() > c.budget.CacheLimit()/2 {
		return
	}
	c.shrink(item.cost())
	c.hold(item)
	item.usedAt = c.period
	c.items.Add(key, item)
	c.siblings[key.encoding].note(item)
	// The base may have left, and come back with its delta.
	c.shrink(0)
}

// short says that little room is left.
func (c *cache) short() bool { return c.budget.Cache.Used() >= c.budget.CacheLimit()*3/4 }

func (c *cache) dropIfShort(key cacheKey) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.short() {
		c.items.Remove(key)
	}
}

// baseFor returns nil unless a delta is worth a try.
func (c *cache) baseFor(key cacheKey, size int) *cached {
	c.mu.Lock()
	defer c.mu.Unlock()
	if size > maxCompacted || !c.short() || c.items.Contains(key) {
		return nil
	}
	return c.siblings[key.encoding].next()
}

func (c *cache) shrink(room int64) {
	for c.items.Len() > 0 && c.budget.Cache.Used()+room > c.budget.CacheLimit() {
		c.items.RemoveOldest()
	}
}

// fit yields to indexes that have grown.
func (c *cache) fit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.shrink(0)
}

// age is called once in every upkeep. It frees what has not been used for long.
func (c *cache) age() {
	const periods = int64(10 * time.Minute / upkeepEvery)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.period++
	for {
		_, oldest, found := c.items.GetOldest()
		if !found || c.period-oldest.usedAt < periods {
			return
		}
		c.items.RemoveOldest()
	}
}
