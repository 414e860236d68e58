package catalog

import (
	"sync"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/store"
)

const (
	// Beyond maxUnheld resources, everyResource stands for the rest.
	maxUnheld     = 1024
	everyResource = "*"
)

// unheld knows the resources of which the node has told something that no view may hold: a forwarded
// answer, an evicted view, a write. A cloud that lags could start a new view of them with an older state.
// Only the resource is stored, and once, so that writes cost the disk nothing.
type unheld struct {
	store *store.Store

	mu sync.Mutex
	// stored has the resources that are on disk, and unbounded those of them for which no version says how far the node has told.
	stored, unbounded sets.Set[string]
}

func loadUnheld(s *store.Store) *unheld {
	stored := sets.KeySet(s.Entries(store.Unheld))
	return &unheld{store: s, stored: stored, unbounded: stored.Clone()}
}

// noteWrite is for what a floor bounds until the node stops.
func (u *unheld) noteWrite(resource schema.GroupResource) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.save(resource)
}

func (u *unheld) note(resource schema.GroupResource) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.unbounded.Insert(u.save(resource))
}

// save returns the name that stands for a resource. The caller holds mu.
func (u *unheld) save(resource schema.GroupResource) string {
	name := resource.String()
	if !u.stored.Has(name) && u.stored.Len() >= maxUnheld {
		name = everyResource
	}
	if !u.stored.Has(name) {
		u.stored.Insert(name)
		u.store.Save(store.Unheld, map[string][]byte{name: []byte("true")})
	}
	return name
}

// needsPresent says that a new view of the resource must start from the apiserver's present state.
func (u *unheld) needsPresent(resource schema.GroupResource) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.unbounded.HasAny(resource.String(), everyResource)
}
