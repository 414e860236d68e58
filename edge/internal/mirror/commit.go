package mirror

import (
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
)

// update is a step of a view from one committed state to the next.
type update struct {
	next *snapshot.Snapshot
	// steps lead there. Without fresh they are all that changes on disk.
	steps []*snapshot.Step
	// bodies are new.
	bodies []*record.Record
	// patches is set if the steps are nothing else.
	patches []store.Patch
	// fresh means that next does not follow from the present, and whole that the disk must be written anew.
	fresh, whole bool
	// restored means that the cluster's history was replaced, and compared that the cloud has vouched for next.
	restored, compared bool
	epoch              uint64
	rewound            uint64
	currentAt          time.Time
}

func (u *update) removes() bool {
	isRemoval := func(c snapshot.Change) bool { return c.New == nil }
	return slices.ContainsFunc(u.steps, func(step *snapshot.Step) bool { return slices.ContainsFunc(step.Changes, isRemoval) })
}

// commit writes an update, and only then shows it to readers. The caller is the owner.
func (r *Replica) commit(u *update, room Room) error {
	r.mu.Lock()
	growth, share := u.next.Memory-r.index, r.logShare()
	r.mu.Unlock()
	held := r.hold(room)
	held.size = u.next.Memory - growth
	if err := held.grow(max(growth, 0)); err != nil {
		return err
	}
	defer held.release()

	u.next.Trim(share)
	c := r.commitOf(u)
	return withRoom(room, func() error {
		// No reader may load the view between the two.
		r.mu.Lock()
		defer r.mu.Unlock()
		if err := r.Disk.Commit(c); err != nil {
			return err
		}
		held.release()
		if u.fresh {
			r.verified.Store(u.compared)
			r.restart(u.next, snapshot.ErrExpired)
		} else {
			r.publish(u.next)
		}
		return nil
	})
}

func (r *Replica) commitOf(u *update) *store.Commit {
	stored, next := r.Disk.Record(), u.next
	c := &store.Commit{
		CurrentAt: u.currentAt, Whole: u.fresh || u.whole, Restored: u.restored, Bodies: u.bodies, Patches: u.patches,
		Content: store.Content{
			Scope: stored.Scope, Metadata: stored.Metadata, Resource: next.Resource, Version: next.Version, Digest: next.Digest, Objects: next.Len(), Bytes: next.Bytes,
			Index: next.Memory, Quiet: next.Quiet(nil), Epoch: u.epoch, Rewound: max(u.rewound, stored.Rewound),
		},
	}
	if c.Whole {
		c.Put = slices.Collect(next.Objects(snapshot.Range{}, nil))
		return c
	}
	changed := snapshot.Overlay{}
	for _, step := range u.steps {
		for _, change := range step.Changes {
			changed[change.Key()] = change.New
		}
	}
	for key, o := range changed {
		if o == nil {
			c.Delete = append(c.Delete, key)
		} else {
			c.Put = append(c.Put, o)
		}
	}
	return c
}
