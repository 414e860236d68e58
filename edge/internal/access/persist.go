package access

import (
	"encoding/json"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// changes is what one change of the guard's state means for the store.
type changes struct {
	entries map[store.Kind]map[string][]byte
}

func (c *changes) set(kind store.Kind, key string, value []byte) {
	if c.entries[kind] == nil {
		c.entries[kind] = map[string][]byte{}
	}
	c.entries[kind][key] = value
}

func encode[T *caller | *right](entry T) []byte {
	text, _ := json.Marshal(entry) //nolint:errchkjson // plain fields only
	return text
}

// change edits the state under the mutex, and stores the result outside it.
func (g *Guard) change(edit func(*changes)) {
	g.saving.Lock()
	defer g.saving.Unlock()
	c := &changes{entries: map[store.Kind]map[string][]byte{}}
	g.mu.Lock()
	edit(c)
	g.mu.Unlock()
	for kind, entries := range c.entries {
		g.store.Save(kind, entries)
	}
}

// load skips what it cannot read. That costs a caller one review, and gives nobody anything.
func (g *Guard) load() {
	for hash, text := range g.store.Entries(store.Callers) {
		c := new(caller)
		if err := json.Unmarshal(text, c); err != nil {
			klog.ErrorS(err, "Skipping a stored caller")
			continue
		}
		g.callers[hash] = c
	}
	for _, text := range g.store.Entries(store.Rights) {
		r := &right{lost: make(chan struct{})}
		err := json.Unmarshal(text, r)
		if err == nil {
			r.selector, err = selector.Parse(r.Scope)
		}
		if err != nil {
			klog.ErrorS(err, "Skipping a stored right")
			continue
		}
		g.addRight(r)
	}
}
