package overlay

import (
	"sync/atomic"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
)

// An informer drops an update whose resourceVersion has not changed, and resumes from the last version that it has seen.
// So an object that changes with the facts gets a version of the node's own, and so do its lists and bookmarks.
const (
	// ownMark is the first byte of such a version, far above any that a cluster reaches.
	ownMark, markShift = 0x4d, 56
	// maxPlaces is how many lists and bookmarks can be resumed from.
	maxPlaces = 4096
)

// OwnVersion says whether a resourceVersion is of an overlay's making, and so means nothing anywhere else.
func OwnVersion(version uint64) bool { return version>>markShift == ownMark }

// place is what a client has: the cluster's objects at a version, changed by some facts.
type place struct{ version, generation uint64 }

// versions gives out the node's own. They rise, and none is given twice.
type versions struct {
	last   atomic.Uint64
	places *lru.Cache[uint64, place]
}

func newVersions() *versions {
	v := &versions{}
	v.places, _ = lru.New[uint64, place](maxPlaces) // the size is valid
	// An earlier process has given out far less than one for each microsecond.
	v.last.Store(ownMark<<markShift | uint64(time.Now().UnixMicro())&(1<<markShift-1))
	return v
}

func (v *versions) next() uint64 { return v.last.Add(1) }

// mark returns a version from which a watch can resume.
func (v *versions) mark(version uint64, f *facts) uint64 {
	own := v.next()
	v.places.Add(own, place{version, f.generation})
	return own
}
