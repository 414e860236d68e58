package store

import (
	"testing"

	"github.com/metarelay/metarelay/edge/internal/seal"
)

func TestNewBodiesShareTheirPages(t *testing.T) {
	dir := t.TempDir()
	s, before := open(t, dir, seal.Key{}, roomy), podsOf("a", 2000, 1000)
	v := fill(t, s, "a", before)
	s.Upkeep(0)
	const changes = 50
	after := podsOf("a", 2000, 1000)
	for _, r := range before.records()[:changes] {
		after[r.Key] = pod(r.Key, 6, 1000)
	}
	must(t, v.Commit(change(v, before, after)))
	if pages := len(filesOf(t, dir)["db-wal"]) / pageSize; pages > 2*changes {
		t.Errorf("%d small changes wrote %d pages", changes, pages)
	}
}
