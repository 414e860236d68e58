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
	bytes  []byte
	usedAt int64
}

// cache keeps the bodies and encodings that were used last.
type cache struct {
	budget *memory.Budget

	mu    sync.Mutex
	items *simplelru.LRU[cacheKey, *cached]
	// period counts the calls of age.
	period int64
}

func newCache(budget *memory.Budget) *cache {
	items, _ := simplelru.NewLRU(math.MaxInt, func(_ cacheKey, item *cached) { budget.Cache.Add(-item.cost()) }) // the size is valid
	return &cache{budget: budget, items: items}
}

func (item *cached) cost() int64 { return int64(cap(item.bytes) + cachedOverhead) }

func (c *cache) get(key cacheKey) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	item, found := c.items.Get(key)
	if !found {
		return nil
	}
	item.usedAt = c.period
	return item.bytes
}

// has does not count as a use.
func (c *cache) has(digest protocol.Digest) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.items.Contains(cacheKey{digest, JSON}) || c.items.Contains(cacheKey{digest, Protobuf})
}

func (c *cache) put(key cacheKey, bytes []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	item := &cached{bytes, c.period}
	if c.items.Contains(key) || item.cost() > c.budget.CacheLimit()/2 {
		return
	}
	c.shrink(item.cost())
	c.budget.Cache.Add(item.cost())
	c.items.Add(key, item)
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
