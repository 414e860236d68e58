package mirror

import (
	"errors"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/store"
)

// Room frees what a view lacks, at the cost of other views. Each method says whether it freed anything.
type Room interface {
	FreeDisk(bytes int64) bool
	FreeMemory(bytes int64) bool
}

// MemoryOnly is room that evicts nothing from the disk.
type MemoryOnly struct{ Room }

// FreeDisk implements Room.
func (MemoryOnly) FreeDisk(int64) bool { return false }

// OverBudget says whether err means that a view does not fit on the node.
func OverBudget(err error) bool {
	return errors.Is(err, store.ErrOverBudget) || errors.Is(err, memory.ErrOverBudget)
}

func withRoom(room Room, write func() error) error {
	for {
		err := write()
		shortage, short := errors.AsType[*store.Shortage](err)
		if !short || !room.FreeDisk(shortage.Bytes) {
			return err
		}
	}
}

// As on disk, the last sixteenth of the indexes' share is for small views.
const reserveShare, smallShare = 16, 64

// holding is index memory that is counted for something under way.
type holding struct {
	shared *Shared
	room   Room
	bytes  int64
	// size is that of the whole index that it belongs to.
	size int64
}

func (s *Shared) hold(room Room) *holding { return &holding{shared: s, room: room} }

func (h *holding) grow(bytes int64) error {
	indexes := h.shared.Memory.Indexes
	var spare int64
	if h.size+bytes > indexes.Limit/smallShare {
		spare = indexes.Limit / reserveShare
	}
	for bytes > 0 && !indexes.Take(bytes, spare) {
		if !h.room.FreeMemory(indexes.Used() + bytes + spare - indexes.Limit) {
			return memory.ErrOverBudget
		}
	}
	h.bytes += bytes
	h.size += bytes
	if h.shared.Memory.Cache.Used() > h.shared.Memory.CacheLimit() {
		h.shared.Bodies.Fit()
	}
	return nil
}

func (h *holding) release() {
	h.shared.Memory.Indexes.Add(-h.bytes)
	h.size -= h.bytes
	h.bytes = 0
}
