package mirror

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/metarelay/metarelay/edge/internal/memory"
	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// Why the watchers of a view can get no more from it.
var (
	// ErrAsleep means that the view is no longer followed. Its watchers can go on elsewhere.
	ErrAsleep = errors.New("the view is no longer followed")
	// ErrClosed means that the resource is gone, and the watcher has had all its events.
	ErrClosed = errors.New("the resource is gone")
)

// Shared is what all views of a node have in common.
type Shared struct {
	Bodies *store.Bodies
	Memory *memory.Budget

	// working bounds the mirrors that have frames in hand, and so the memory that those take.
	working *semaphore.Weighted
	loaded  atomic.Int64
}

// NewShared returns it.
func NewShared(bodies *store.Bodies, budget *memory.Budget) *Shared {
	const mirrorsAtWork = 2
	return &Shared{Bodies: bodies, Memory: budget, working: semaphore.NewWeighted(mirrorsAtWork)}
}

// Replica is a view's content: on disk, and while it is loaded in memory too.
type Replica struct {
	// Fixed.
	*Shared
	Scope *selector.Selector
	Disk  *store.View
	feed  snapshot.Feed
	// owner is held by whoever may change the content, as a mirror does for its whole life.
	owner *semaphore.Weighted
	// discarded is why the view is being dropped.
	discarded atomic.Pointer[error]

	// verified says that no body has gone unread since it came from the disk.
	verified atomic.Bool

	// mu is held while the snapshot is loaded, committed or replaced. No reader of a loaded view takes it.
	mu sync.Mutex
	// index and log are what the memory budget counts for the snapshot.
	index, log int64
}

// NewReplica returns one that is not loaded.
func NewReplica(shared *Shared, scope *selector.Selector, disk *store.View) *Replica {
	return &Replica{Shared: shared, Scope: scope, Disk: disk, owner: semaphore.NewWeighted(1)}
}

// Loaded returns the present snapshot, or nil if it is not in memory.
func (r *Replica) Loaded() *snapshot.Snapshot { return r.feed.Load() }

// Version is the position that a reader would get, and 0 if the view has none.
func (r *Replica) Version() uint64 {
	if s := r.Loaded(); s != nil {
		return s.Version
	}
	return r.Disk.Record().Version
}

// Load returns the present snapshot, and reads it from disk if need be. It fails with store.ErrLost or memory.ErrOverBudget.
func (r *Replica) Load(room Room) (*snapshot.Snapshot, error) {
	if s := r.Loaded(); s != nil {
		return s, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.Loaded(); s != nil {
		return s, nil
	}
	s, held, err := r.read(room, r.Disk.Members)
	if err != nil {
		return nil, err
	}
	r.verified.Store(false)
	r.restart(s, nil)
	held.release()
	return r.Loaded(), nil
}

// loadedWhole is the size up to which reading a part of a view is not worth it.
const loadedWhole = 1000

// Open returns a snapshot with at least the objects of a scope, until done is called. It
// reads no more of a large view than it must, so nothing may follow that snapshot.
func (r *Replica) Open(part *selector.Selector, room Room) (s *snapshot.Snapshot, done func(), err error) {
	namespace, name := part.Exact(selector.NamespaceField), part.Exact(selector.NameField)
	stored := r.Disk.Record()
	if stored.Resource != nil && stored.Resource.Namespaced && namespace == "" {
		name = ""
	}
	narrower := name != "" || namespace != r.Scope.Exact(selector.NamespaceField)
	if r.Loaded() != nil || stored.Objects <= loadedWhole || !narrower {
		s, err = r.Load(room)
		return s, func() {}, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.Loaded(); s != nil {
		return s, func() {}, nil
	}
	s, held, err := r.read(room, func(visit func(*store.Object) error) error { return r.Disk.Part(namespace, name, visit) })
	if err != nil {
		return nil, nil, err
	}
	var alone snapshot.Feed
	alone.Publish(s)
	return alone.Load(), held.release, nil
}

func (r *Replica) read(room Room, members func(func(*store.Object) error) error) (*snapshot.Snapshot, *holding, error) {
	stored := r.Disk.Record()
	if stored.Version == 0 {
		return nil, nil, store.ErrLost
	}
	s, held := snapshot.New(stored.Resource, stored.Version, stored.Quiet), r.hold(room)
	err := members(func(o *store.Object) error {
		s.Put(o)
		return held.grow(o.Memory())
	})
	if err != nil {
		held.release()
		return nil, nil, err
	}
	return s, held, nil
}

// Verified says that each body has come over the link, or has been read, since the view was loaded.
func (r *Replica) Verified() bool { return r.verified.Load() && r.Loaded() != nil }

// NoteVerified is for whoever has read them all.
func (r *Replica) NoteVerified() { r.verified.Store(true) }

// IndexMemory is what unloading would free.
func (r *Replica) IndexMemory() int64 {
	if s := r.Loaded(); s != nil {
		return s.Memory
	}
	return 0
}

// Unload frees the snapshot, unless the view has an owner or is being loaded. It says whether it did.
func (r *Replica) Unload() bool {
	if !r.owner.TryAcquire(1) {
		return false
	}
	defer r.disown()
	if !r.mu.TryLock() {
		return false
	}
	defer r.mu.Unlock()
	loaded := r.Loaded() != nil
	r.restart(nil, ErrAsleep)
	r.Disk.ForgetRetired()
	return loaded
}

// Discard frees the snapshot of a view that is being dropped, once its owner has gone. Its watchers get why.
func (r *Replica) Discard(why error) {
	r.discarded.CompareAndSwap(nil, &why)
	if r.owner.TryAcquire(1) {
		r.disown()
	}
}

func (r *Replica) disown() {
	r.owner.Release(1)
	why := r.discarded.Load()
	if why == nil || !r.owner.TryAcquire(1) {
		return
	}
	defer r.owner.Release(1)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.restart(nil, *why)
	r.Disk.ForgetRetired()
}

// Vanish tells the watchers that every object has gone with its resource, and ends their watches. Only the owner may call it.
func (r *Replica) Vanish() {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.Loaded()
	if s == nil {
		return
	}
	var changes []snapshot.Change
	for o := range s.Objects(snapshot.Range{}, nil) {
		changes = append(changes, snapshot.Change{Old: o})
	}
	r.publish(s.Next(s.Resource, s.Version+1, snapshot.NewCatchUp(s.Version, s.Version+1, changes)))
	r.restart(nil, ErrClosed)
}

// EndWatches ends the open watches with an error, and leaves the content as it is.
func (r *Replica) EndWatches(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.restart(r.Loaded(), why)
}

// restart and publish need mu held.
func (r *Replica) restart(next *snapshot.Snapshot, why error) {
	r.count(next)
	r.feed.Restart(next, why)
}

func (r *Replica) publish(next *snapshot.Snapshot) {
	r.count(next)
	r.feed.Publish(next)
}

func (r *Replica) count(next *snapshot.Snapshot) {
	var index, log int64
	if next != nil {
		index, log = next.Memory, next.LogMemory()
		r.loaded.Add(1)
	}
	if r.Loaded() != nil {
		r.loaded.Add(-1)
	}
	r.Memory.Indexes.Add(index - r.index)
	r.Memory.Logs.Add(log - r.log)
	r.index, r.log = index, log
}

// logShare lets a log have half of what is free, and never less than its even share.
func (r *Replica) logShare() int64 {
	logs := r.Memory.Logs
	return max(r.log+(logs.Limit-logs.Used())/2, logs.Limit/max(r.loaded.Load(), 1)/2)
}

// relabel shows readers a position that the store has taken from the marks, and trims a log that has gone quiet.
func (r *Replica) relabel() uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	s, stored := r.Loaded(), r.Disk.Record()
	if s == nil {
		return stored.Version
	}
	next := s.Next(s.Resource, max(s.Version, stored.Version))
	next.Trim(r.logShare())
	if next.Version != s.Version || next.LogMemory() != s.LogMemory() {
		r.publish(next)
	}
	return next.Version
}
