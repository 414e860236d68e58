package store

import (
	"errors"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Commit is one atomic change of a view.
type Commit struct {
	Content   Content
	CurrentAt time.Time
	// Whole says that Put is all the objects. Otherwise the view must be on disk already.
	Whole bool
	// Restored says that the versions in the view's marks belong to another history.
	Restored bool
	// Bodies are new. The other objects of Put must be staged, or held by another view.
	Bodies []*record.Record
	Put    []*Object
	Delete []string
	// Patches, if there are any, are all of the change once more, in its order.
	Patches []Patch
}

func (c *Commit) apply(r *Record) {
	r.Content, r.CurrentAt, r.Heard = c.Content, c.CurrentAt, 0
	if c.Restored {
		r.Missed, r.Floor = nil, 0
	}
	r.reach(c.Content.Version)
}

// Reserve sets room aside for so much JSON to be staged, in place of any earlier reservation. It fails with a Shortage.
func (v *View) Reserve(bytes int64) error {
	d := v.views.disk
	d.writing.Lock()
	defer d.writing.Unlock()
	v.release(v.reserved)
	if bytes == 0 {
		return nil
	}
	if err := v.views.makeRoom(v.claimFor(bytes)); err != nil {
		return err
	}
	v.reserved = bytes
	v.views.space.reserved.Add(bytes)
	return nil
}

func (v *View) release(bytes int64) {
	bytes = min(bytes, v.reserved)
	v.reserved -= bytes
	v.views.space.reserved.Add(-bytes)
}

func (v *View) claimFor(bytes int64) claim {
	c := claim{size: v.Record().Bytes + v.staged + bytes, bytes: bytes}
	if v.Record().Version == 0 {
		c.views = 1
	}
	return c
}

// Stage keeps the bodies of a catch-up until a commit or Unstage. It writes those of fresh, and
// returns all of them, with those of the borrowed objects that the disk still has.
func (v *View) Stage(fresh []*record.Record, borrowed []*Object) (staged []*Object, err error) {
	d := v.views.disk
	d.writing.Lock()
	defer d.writing.Unlock()
	bytes := sizeOf(fresh)
	v.release(bytes)
	err = v.write(v.claimFor(bytes), func(t *tx) error {
		staged = staged[:0]
		for _, r := range fresh {
			if err := t.putBody(r); err != nil {
				return err
			}
			staged = append(staged, ObjectOf(r))
		}
		for _, o := range borrowed {
			has, err := t.ensureBody(o)
			if err != nil {
				return err
			}
			if has {
				staged = append(staged, o)
			}
		}
		for _, o := range staged {
			if err := t.stage(v.id, o); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	v.staged += max(bytes, 1)
	v.views.bodies.remember(fresh)
	return staged, nil
}

// Unstage gives up what is staged and reserved, and any failed write.
func (v *View) Unstage() {
	d := v.views.disk
	d.writing.Lock()
	defer d.writing.Unlock()
	v.release(v.reserved)
	if v.staged > 0 && d.write(housekeeping, func(t *tx) error { return t.unstage(v.id) }) == nil {
		v.staged = 0
	}
}

// Retry finds out whether a write as large as the view's last failed one would work now. That spares the link a fetch in vain.
func (v *View) Retry() error {
	d := v.views.disk
	d.writing.Lock()
	defer d.writing.Unlock()
	if v.unwritten == 0 {
		return nil
	}
	filler := &record.Record{Digest: protocol.Digest{uint64(v.id), uint64(d.now())}} //nolint:gosec // any new number will do
	filler.JSON = make([]byte, v.unwritten)
	err := v.write(claim{bytes: v.unwritten}, func(t *tx) error {
		if err := t.putBody(filler); err != nil {
			return err
		}
		return t.retire(0, filler)
	})
	if errors.Is(err, ErrWrite) {
		return err
	}
	return nil
}

// Abandon says that a failed write of the view will not be tried again.
func (v *View) Abandon() { v.views.disk.health.note(v.id, nil) }

// Commit changes the view's members and its position in one transaction. It fails with a Shortage, ErrLost or ErrWrite.
func (v *View) Commit(c *Commit) error {
	d := v.views.disk
	d.writing.Lock()
	defer d.writing.Unlock()
	if v.commitToJournal(c) {
		v.views.bodies.remember(c.Bodies)
		return nil
	}
	before, stamp := v.Record(), newStamp()
	apply := func(r *Record) {
		c.apply(r)
		r.Stamp = stamp
	}
	wish := v.claimFor(sizeOf(c.Bodies))
	wish.size, wish.members = c.Content.Bytes, int64(c.Content.Objects-before.Objects)
	wish.excess = excessOf(&c.Content) - excessOf(&before.Content) - (before.Bytes - v.storedRecord().Bytes)
	err := v.write(wish, func(t *tx) error {
		if err := v.putMembers(t, c); err != nil {
			return err
		}
		next := *v.Record()
		apply(&next)
		return t.putRecord(v.id, &next)
	})
	if err != nil {
		return err
	}
	v.edit(apply)
	v.caughtUp()
	v.eraseDeleted(c, before)
	v.lost.Store(false)
	v.views.space.count(&before.Content, -1)
	v.views.space.count(&c.Content, 1)
	v.views.bodies.remember(c.Bodies)
	return nil
}

func (v *View) putMembers(t *tx, c *Commit) error {
	if v.lost.Load() && !c.Whole {
		return ErrLost
	}
	if err := v.prepareMembers(t, c); err != nil {
		return err
	}
	unclaimed := sets.New[protocol.Digest]()
	for _, r := range c.Bodies {
		if err := t.putBody(r); err != nil {
			return err
		}
		unclaimed.Insert(r.Digest)
	}
	for _, key := range c.Delete {
		if err := t.deleteMember(v.id, t.memberKey(key)); err != nil {
			return err
		}
	}
	for _, o := range c.Put {
		if err := v.putMember(t, o, unclaimed.Has(o.Digest), c.Whole); err != nil {
			return err
		}
		unclaimed.Delete(o.Digest)
	}
	for _, r := range c.Bodies {
		if !unclaimed.Has(r.Digest) {
			continue
		}
		if err := t.retire(v.id, r); err != nil {
			return err
		}
	}
	return nil
}

// prepareMembers leaves the rows as the commit expects them, but for those that it replaces.
func (v *View) prepareMembers(t *tx, c *Commit) error {
	if c.Whole {
		return t.deleteMembers(v.id)
	}
	if v.ahead == nil {
		return nil
	}
	changed := sets.New(c.Delete...)
	for _, o := range c.Put {
		changed.Insert(o.Key)
	}
	return v.putAhead(t, changed.Has)
}

func (v *View) putMember(t *tx, o *Object, hasBody, isFirst bool) (err error) {
	if !hasBody && v.staged > 0 {
		hasBody, err = t.claim(v.id, o)
	}
	if !hasBody && err == nil {
		hasBody, err = t.ensureBody(o)
	}
	if err != nil {
		return err
	}
	if !hasBody {
		return ErrLost
	}
	key := t.memberKey(o.Key)
	if !isFirst {
		if err := t.retireMember(v.id, key); err != nil {
			return err
		}
	}
	return t.putMember(v.id, key, o)
}

// write runs a transaction that must fit the budget, or else must not add to what is used.
// The claim's bytes are the most that it adds.
func (v *View) write(wish claim, statements func(*tx) error) (err error) {
	all := v.views
	defer func(bytes int64) {
		v.unwritten = 0
		if errors.Is(err, ErrWrite) {
			v.unwritten = max(bytes, 1)
		}
	}(wish.bytes)
	if v.dropped.Load() {
		return ErrLost
	}
	// Bodies that are there already, or that this write retires, may make up for a shortage.
	if err := all.makeRoom(wish); err != nil && !errors.Is(err, ErrOverBudget) {
		return err
	}
	wish.bytes = 0
	return all.disk.write(v.id, func(t *tx) error {
		usedBefore := all.space.used(t.totals, claim{})
		if err := statements(t); err != nil {
			return err
		}
		for more := true; more && all.space.check(t.totals, wish) != nil; {
			var err error
			if more, err = t.sweep(t.now, all.bodies.retired.keep); err != nil {
				return err
			}
		}
		if all.space.used(t.totals, wish) <= usedBefore {
			return nil
		}
		return all.space.check(t.totals, wish)
	})
}

func sizeOf(records []*record.Record) (bytes int64) {
	for _, r := range records {
		bytes += int64(max(r.Size(), memberOverhead))
	}
	return bytes
}
