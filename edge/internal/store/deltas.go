package store

import (
	"slices"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const (
	// deltaOverhead is a delta's place in the map and the list.
	deltaOverhead = 128
	// maxDepth bounds the deltas between an object and its last body in the database, and maxRebuilt what applying them copies.
	maxDepth, maxRebuilt = 256, 16 << 20
)

// delta makes a body of an earlier one.
type delta struct {
	base, result protocol.Digest
	bytes        []byte
	// journalled says that the journal has it, and that a view may have no other way to its result.
	journalled bool
}

func (d *delta) cost() int64 { return int64(len(d.bytes) + deltaOverhead) }

// deltas has those of the journal, and earlier ones for the watchers that are behind. They take at most half of the memory for retired bodies.
type deltas struct {
	account *memory.Account

	mu       sync.Mutex
	byResult map[protocol.Digest]*delta
	// oldestFirst may have some that byResult has replaced. All that are journalled come last.
	oldestFirst            []*delta
	bytes, journalledBytes int64
}

func newDeltas(account *memory.Account) *deltas {
	return &deltas{account: account, byResult: map[protocol.Digest]*delta{}}
}

// hasRoom says whether the journal may have some more.
func (all *deltas) hasRoom(patches []Patch) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	bytes := all.journalledBytes
	for _, p := range patches {
		bytes += int64(len(p.Delta) + deltaOverhead)
	}
	return bytes <= all.account.Limit/2
}

// agrees is false if another view has come to a patch's result from another body, which only that view keeps.
func (all *deltas) agrees(p Patch) bool {
	all.mu.Lock()
	defer all.mu.Unlock()
	known := all.byResult[p.Result.Digest]
	return known == nil || !known.journalled || known.base == p.Base
}

func (all *deltas) add(p Patch) {
	all.mu.Lock()
	defer all.mu.Unlock()
	if known := all.byResult[p.Result.Digest]; known != nil && known.journalled {
		return
	}
	d := &delta{base: p.Base, result: p.Result.Digest, bytes: p.Delta, journalled: true}
	all.byResult[d.result] = d
	all.oldestFirst = append(all.oldestFirst, d)
	all.journalledBytes += d.cost()
	all.count(d.cost())
	for all.bytes > all.account.Limit/2 && !all.oldestFirst[0].journalled {
		all.dropOldest()
	}
}

func (all *deltas) count(bytes int64) {
	all.bytes += bytes
	all.account.Add(bytes)
}

func (all *deltas) dropOldest() {
	d := all.oldestFirst[0]
	all.oldestFirst[0] = nil
	all.oldestFirst = all.oldestFirst[1:]
	all.count(-d.cost())
	if all.byResult[d.result] == d {
		delete(all.byResult, d.result)
	}
}

// release hears that the journal is empty.
func (all *deltas) release() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, d := range all.oldestFirst {
		d.journalled = false
	}
	all.journalledBytes = 0
}

func (all *deltas) get(result protocol.Digest) *delta {
	all.mu.Lock()
	defer all.mu.Unlock()
	return all.byResult[result]
}

// resolve returns a body that find has, or makes it of an earlier one that find has. It returns nil if there is none.
func (all *deltas) resolve(wanted protocol.Digest, find func(protocol.Digest) ([]byte, error)) ([]byte, error) {
	var way []*delta
	body, err := find(wanted)
	for at := wanted; body == nil && err == nil; body, err = find(at) {
		d := all.get(at)
		if d == nil || len(way) == 2*maxDepth {
			return nil, nil
		}
		way = append(way, d)
		at = d.base
	}
	for _, d := range slices.Backward(way) {
		if err == nil {
			body, err = protocol.Apply(body, d.bytes)
		}
	}
	return body, err
}
