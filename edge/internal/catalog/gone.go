package catalog

import (
	"slices"
	"time"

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
func (c *Catalog) Gone(s Sighting) bool {
	return slices.ContainsFunc(c.index.near(s.Scope), func(v *view) bool { return v.stored() && v.scope.Contains(s.Scope) && v.showsGone(s) })
}

func (v *view) showsGone(s Sighting) bool {
	if loaded := v.replica.Loaded(); loaded != nil && loaded.Removed(s.UID) {
		return true
	}
	seed := v.seedFor(s.Scope.Unfiltered())
	if seed == nil {
		return false
	}
	if len(seed.Objects) == 0 || seed.Objects[0].UID != s.UID {
		// A removal that came later may have been this object's, and a restart forgets whose it was.
		return seed.CurrentAt.After(s.At) || v.record().RemovedAt.After(s.At)
	}
	body, err := v.catalog.options.Store.Bodies.JSON(seed.Objects[0])
	return err == nil && satoken.EndedByDeletion(satoken.DeletionOf(body), s.Now)
}
