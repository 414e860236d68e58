package view

import (
	"slices"
	"time"

	"github.com/tidwall/gjson"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/internal/satoken"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Sighting is an object that is known to have existed.
type Sighting struct {
	// Scope has the object's name, and whatever else cannot change about it.
	Scope *selector.Selector
	UID   string
	// At is a time, by the node's clock, at which it had been made. Now is the cluster's time.
	At, Now time.Time
}

// Gone says whether a view shows that an object has been deleted. It wakes none.
func (m *Manager) Gone(s Sighting) bool {
	key := record.Key(s.Scope.Exact(selector.NamespaceField), s.Scope.Exact(selector.NameField))
	// later says, for each view that would have the object, whether it was current after the sighting.
	later := map[int64]bool{}
	var removed bool
	m.mu.Lock()
	for _, v := range m.near(s.Scope) {
		if v.ready() && v.selector.Contains(s.Scope) {
			currentAt, _ := v.currency()
			later[v.stored.ID] = currentAt.After(s.At)
			removed = removed || v.content != nil && v.content.hasRemoved(s.UID)
		}
	}
	m.mu.Unlock()
	for id, isLater := range later {
		object, err := m.store.Object(id, key)
		switch {
		case err != nil:
		case gjson.GetBytes(object, "metadata.uid").Str != s.UID:
			removed = removed || isLater
		default:
			removed = removed || satoken.EndedByDeletion(object, s.Now)
		}
	}
	return removed
}

func (c *content) hasRemoved(uid string) bool {
	return slices.ContainsFunc(c.history, func(e *entry) bool {
		return slices.ContainsFunc(e.changes, func(change Change) bool {
			return change.Old != nil && change.Old.UID == uid && (change.New == nil || change.New.UID != uid)
		})
	})
}
