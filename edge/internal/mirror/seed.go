package mirror

import (
	"maps"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Seed is what another view has of a view's scope. Taking it costs the link nothing.
type Seed struct {
	Objects []*store.Object
	// Metadata says that they have no more than that.
	Metadata bool
	// The rest is set if those are all the objects that the scope had at Version.
	Resource  *protocol.Resource
	Version   uint64
	Quiet     store.Quiet
	CurrentAt time.Time
	Epoch     uint64
	Rewound   uint64
	Missed    []protocol.Written
}

// TryAdopt moves a view that has no owner to a whole seed, and says whether it did.
func (r *Replica) TryAdopt(seed *Seed, room Room) (bool, error) {
	if !r.owner.TryAcquire(1) {
		return false, nil
	}
	defer r.disown()
	defer r.Disk.Abandon()
	_, _ = r.Load(room) // what cannot be loaded is replaced
	return true, r.adopt(seed, room)
}

// adopt needs the view loaded, if it can be. A copy of what the node has already is worth no other view.
func (r *Replica) adopt(seed *Seed, room Room) error {
	room = MemoryOnly{room}
	present, stored := r.Loaded(), r.Disk.Record()
	if present != nil && stored.Epoch == seed.Epoch && present.Version >= seed.Version {
		return nil
	}
	if stored.Metadata && !seed.Metadata {
		defer r.Disk.Unstage()
		projected := *seed
		var err error
		if projected.Objects, err = r.stageMetadata(seed.Objects, room); err != nil {
			return err
		}
		seed = &projected
	}
	for _, w := range seed.Missed {
		r.Disk.Miss(w)
	}
	u := &update{epoch: seed.Epoch, rewound: seed.Rewound, currentAt: seed.CurrentAt, restored: present != nil && stored.Epoch != seed.Epoch}
	if present == nil || u.restored {
		u.fresh, u.next = true, snapshot.New(seed.Resource, seed.Version, seed.Quiet)
		for _, o := range seed.Objects {
			u.next.Put(o)
		}
		return r.commit(u, room)
	}
	target := snapshot.Overlay{}
	for o := range present.Objects(snapshot.Range{}, nil) {
		target[o.Key] = nil
	}
	for _, o := range seed.Objects {
		target[o.Key] = o
	}
	changes := changesOf(present, target)
	// Where the seed has been quiet since the view's position, nothing has come and gone either.
	if len(changes) > 0 || seed.Quiet.Since > present.Version || len(seed.Quiet.Gaps) > 0 {
		u.steps = []*snapshot.Step{snapshot.NewCatchUp(present.Version, seed.Version, changes)}
	}
	u.next = present.Next(seed.Resource, seed.Version, u.steps...)
	return r.commit(u, room)
}

// stageMetadata makes of whole objects what the cloud would send for a view of their metadata.
func (r *Replica) stageMetadata(whole []*store.Object, room Room) ([]*store.Object, error) {
	staging := newStaging(r, room)
	defer staging.memory.release()
	var records []*record.Record
	var size int
	for i, o := range whole {
		json, err := r.Bodies.JSON(o)
		if err != nil {
			return nil, err
		}
		parsed, err := record.Parse(json)
		if err != nil {
			return nil, err
		}
		metadata := parsed.Metadata()
		records, size = append(records, metadata), size+metadata.Size()
		if size < bytesPerCommit && i < len(whole)-1 {
			continue
		}
		if err := staging.add(records, nil); err != nil {
			return nil, err
		}
		records, size = nil, 0
	}
	return slices.Collect(maps.Values(staging.objects)), nil
}

// changesOf returns how an overlay differs from a snapshot.
func changesOf(s *snapshot.Snapshot, over snapshot.Overlay) []snapshot.Change {
	changes := make([]snapshot.Change, 0, len(over))
	for key, o := range over {
		changes = append(changes, snapshot.Change{Old: s.Get(key), New: o})
	}
	return slices.Clone(slices.DeleteFunc(changes, func(c snapshot.Change) bool {
		return c.Old == c.New || c.Old != nil && c.New != nil && c.Old.Digest == c.New.Digest
	}))
}
