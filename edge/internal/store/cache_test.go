package store

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// sibling returns one of a family of bodies that differ only in their names.
func sibling(family, member int) (cacheKey, []byte) {
	body := make([]byte, 3000)
	_, _ = rand.NewChaCha8([32]byte{byte(family)}).Read(body) // it cannot fail
	copy(body[100:], fmt.Sprint("pod-", member))
	return cacheKey{protocol.DigestOf(body), JSON}, body
}

func TestCacheHoldsSiblingsOfFiveTimesItsSize(t *testing.T) {
	budget := memory.NewBudget(4 << 20)
	c, count := newCache(budget), int(5*budget.CacheLimit()/3000)
	var misses int
	for range 3 {
		misses = 0
		for i := range count {
			if key, body := sibling(i/50, i); c.get(key, nil) == nil {
				misses++
				c.put(key, body)
			}
		}
	}
	if misses > 0 {
		t.Errorf("the third list misses %d of %d", misses, count)
	}
}

func TestCacheGivesWhatWasPutAndKeepsToItsLimit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		budget := memory.NewBudget(64 << 10)
		c, room := newCache(budget), &Room{}
		for range 100 {
			key, body := sibling(rapid.IntRange(0, 3).Draw(t, "family"), rapid.IntRange(0, 30).Draw(t, "member"))
			if got := c.get(key, room); got != nil && !bytes.Equal(got, body) {
				t.Fatalf("got %q, want %q", got, body)
			}
			c.put(key, body)
			if used := budget.Cache.Used(); used > budget.CacheLimit() {
				t.Fatalf("it takes %d bytes of %d", used, budget.CacheLimit())
			}
		}
		c.items.Purge()
		if used := budget.Cache.Used(); used != 0 {
			t.Fatalf("empty, it takes %d bytes", used)
		}
	})
}
