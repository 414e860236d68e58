package source

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
)

const maxCatchUps = 1024

// catchUps remembers the catch-ups that watchers have been given. A version from inside one does not
// mean what it does at the apiserver. They are stored, because a crash is one way to get only a part.
type catchUps struct {
	store *store.Store
	epoch func() uint64

	mu sync.Mutex
	// told has the oldest first.
	told []toldCatchUp
}

type toldCatchUp struct {
	Scope uint64 `json:"scope"`
	Epoch uint64 `json:"epoch,omitempty"`
	snapshot.Told
}

func (t toldCatchUp) key() string {
	return fmt.Sprintf("%x %d %d %d %d %t", t.Scope, t.Epoch, t.First, t.Last, t.To, t.Closed)
}

// hashOf keeps watchers of metadata apart, as they may have a view of their own.
func hashOf(read *Read) uint64 {
	return protocol.DigestOf(fmt.Appendf(nil, "%s %t", read.Scope, read.Form == Metadata)).Hash()
}

func loadCatchUps(s *store.Store, epoch func() uint64) *catchUps {
	c := &catchUps{store: s, epoch: epoch}
	for _, text := range s.Entries(store.CatchUps) {
		var t toldCatchUp
		if json.Unmarshal(text, &t) == nil {
			c.told = append(c.told, t)
		}
	}
	slices.SortFunc(c.told, func(a, b toldCatchUp) int { return cmp.Or(cmp.Compare(a.Epoch, b.Epoch), cmp.Compare(a.To, b.To)) })
	return c
}

// note returns when the catch-up is stored, so that no watcher sends it sooner.
func (c *catchUps) note(read *Read, told snapshot.Told) {
	t := toldCatchUp{hashOf(read), c.epoch(), told}
	c.mu.Lock()
	defer c.mu.Unlock()
	if slices.Contains(c.told, t) {
		return
	}
	text, _ := json.Marshal(t) //nolint:errchkjson // plain fields only
	changes := map[string][]byte{t.key(): text}
	c.told = append(c.told, t)
	if len(c.told) > maxCatchUps {
		changes[c.told[0].key()] = nil
		c.told = c.told[1:]
	}
	c.store.Save(store.CatchUps, changes)
}

// resume returns the version that a client is really at when it names one, or snapshot.ErrExpired.
func (c *catchUps) resume(read *Read, version uint64) (uint64, error) {
	hash, epoch := hashOf(read), c.epoch()
	c.mu.Lock()
	defer c.mu.Unlock()
	at := version
	for _, t := range c.told {
		switch {
		case t.Scope != hash || t.Epoch != epoch || version < t.First || version > t.Last || version == t.To:
		case version != t.Last || !t.Closed:
			return version, snapshot.ErrExpired
		case at == version || t.To < at:
			at = t.To
		}
	}
	return at, nil
}
