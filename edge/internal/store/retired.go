package store

import (
	"slices"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/memory"
)

// retired keeps bodies in memory after they have left the disk, for watchers and lists that
// are behind. The view with the most loses its oldest, so a busy view costs no other its history.
type retired struct {
	account *memory.Account

	mu     sync.Mutex
	sealed map[int64][]byte
	byView map[int64]*retiredOfView
}

type retiredOfView struct {
	ids   []int64
	bytes int64
}

func newRetired(account *memory.Account) *retired {
	return &retired{account: account, sealed: map[int64][]byte{}, byView: map[int64]*retiredOfView{}}
}

func retiredCost(sealed []byte) int64 { return int64(len(sealed) + cachedOverhead/2) }

func (r *retired) get(id int64) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sealed[id])
}

func (r *retired) keep(view, id int64, sealed []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sealed[id] != nil {
		return
	}
	if r.byView[view] == nil {
		r.byView[view] = &retiredOfView{}
	}
	own := r.byView[view]
	own.ids = append(own.ids, id)
	own.bytes += retiredCost(sealed)
	r.sealed[id] = sealed
	for r.account.Used()+retiredCost(sealed) > r.account.Limit && r.sealed[id] != nil {
		r.dropOldest(r.largest())
	}
	r.account.Add(retiredCost(sealed))
}

func (r *retired) largest() (largest int64) {
	var most int64
	for view, held := range r.byView {
		if held.bytes > most {
			largest, most = view, held.bytes
		}
	}
	return largest
}

func (r *retired) dropOldest(view int64) {
	held := r.byView[view]
	cost := retiredCost(r.sealed[held.ids[0]])
	delete(r.sealed, held.ids[0])
	held.ids = held.ids[1:]
	held.bytes -= cost
	r.account.Add(-cost)
	if len(held.ids) == 0 {
		delete(r.byView, view)
	}
}

func (r *retired) forget(view int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.byView[view] != nil {
		r.dropOldest(view)
	}
}
