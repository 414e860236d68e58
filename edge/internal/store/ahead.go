package store

import (
	"encoding/json"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// maxAhead bounds the JSON of the objects whose bodies only the journal has, and so the work of folding it.
const maxAhead = 8 << 20

// journalled are the resources that change all day long, and hold no secret. Their patches go to the journal.
// No others do, since the text that a patch replaces stays on the disk until the journal is folded.
var journalled = []string{"/nodes", "/services", "/endpoints", "discovery.k8s.io/endpointslices", "coordination.k8s.io/leases"}

// Patch is a change of an object that a view has.
type Patch struct {
	Base   protocol.Digest
	Result *Object
	// Delta must not change afterwards.
	Delta []byte
}

// ahead is how a view differs from its rows in the database, by what the journal has.
type ahead struct {
	// stored is the record as the database has it.
	stored  *Record
	objects map[string]patchedObject
	// bytes is the size of those, and grown by how much the view has become larger.
	bytes, grown int64
}

type patchedObject struct {
	*Object
	depth int
}

func newStamp() uint64 { return rand.Uint64() | 1 } //nolint:gosec // it need only differ from the others

// aheadObjects may be called from any goroutine.
func (v *View) aheadObjects() map[string]*Object {
	v.marking.Lock()
	defer v.marking.Unlock()
	if v.ahead == nil {
		return nil
	}
	objects := make(map[string]*Object, len(v.ahead.objects))
	for key, o := range v.ahead.objects {
		objects[key] = o.Object
	}
	return objects
}

// storedRecord is the one that fits the view's rows. The caller holds writing, as for all that follows.
func (v *View) storedRecord() *Record {
	if v.ahead != nil {
		return v.ahead.stored
	}
	return v.Record()
}

func (v *View) journals() bool {
	scope := v.Record().Scope
	return slices.Contains(journalled, scope.Group+"/"+scope.Resource)
}

// suitsJournal says whether a commit is nothing but patches of a kind that the journal takes.
func (v *View) suitsJournal(c *Commit) bool {
	before := v.Record()
	return len(c.Patches) > 0 && !c.Whole && !v.lost.Load() && !v.dropped.Load() && v.unwritten == 0 && v.journals() &&
		c.Content.Resource == before.Resource && c.Content.Epoch == before.Epoch && c.Content.Rewound == before.Rewound && before.Stamp != 0
}

func (v *View) fitsJournal(patches []Patch) bool {
	all, depths, bytes := v.views, map[string]int{}, v.views.aheadBytes
	for _, p := range patches {
		key := p.Result.Key
		if depths[key] == 0 && v.ahead != nil {
			depths[key] = v.ahead.objects[key].depth
		}
		if depths[key] == 0 {
			bytes += int64(p.Result.Size)
		}
		depths[key]++
		if depths[key] > min(maxDepth, maxRebuilt/p.Result.Size) || !all.disk.deltas.agrees(p) {
			return false
		}
	}
	if bytes > maxAhead || !all.disk.deltas.hasRoom(patches) {
		all.disk.journal.foldSoon()
		return false
	}
	// The bodies are counted when they are folded, which must not fail for the budget.
	return bytes < (all.Free()-all.space.budget/reserveShare)/2
}

// commitToJournal says whether it did.
func (v *View) commitToJournal(c *Commit) bool {
	if !v.suitsJournal(c) || !v.fitsJournal(c.Patches) {
		return false
	}
	entry := &journalEntry{
		Version: c.Content.Version, Digest: c.Content.Digest, Bytes: c.Content.Bytes, Index: c.Content.Index, Quiet: c.Content.Quiet, CurrentAt: c.CurrentAt.UnixMilli(),
	}
	for _, p := range c.Patches {
		entry.Patches = append(entry.Patches, journalPatch{Base: p.Base, Object: p.Result.encode(), Delta: p.Delta})
	}
	if !v.append(entry) {
		return false
	}
	v.advance(entry.To, c.Patches, c.apply)
	return true
}

// saveToJournal stores the marks of a view that is ahead, and says whether it did.
func (v *View) saveToJournal(r *Record) bool {
	text, err := json.Marshal(r)
	entry := &journalEntry{Record: text}
	if err != nil || v.ahead == nil || v.lost.Load() || !v.append(entry) {
		return false
	}
	v.advance(entry.To, nil, func(now *Record) { now.reach(r.Version) })
	return true
}

func (v *View) append(entry *journalEntry) bool {
	d := v.views.disk
	entry.View, entry.From, entry.To = v.id, v.Record().Stamp, newStamp()
	if d.file == nil || d.file.readOnly || !d.journal.append(entry) {
		return false
	}
	d.commits.Inc()
	d.committed()
	return true
}

// advance brings the view to where an entry leads.
func (v *View) advance(stamp uint64, patches []Patch, change func(*Record)) {
	all, before := v.views, v.Record()
	for _, p := range patches {
		all.disk.deltas.add(p)
		all.disk.journal.patched.Insert(p.Result.Key)
	}
	v.edit(func(r *Record) {
		if v.ahead == nil {
			v.ahead = &ahead{stored: before, objects: map[string]patchedObject{}}
		}
		v.countAhead(-1)
		for _, p := range patches {
			old := v.ahead.objects[p.Result.Key]
			if old.Object != nil {
				v.ahead.bytes -= int64(old.Size)
			}
			v.ahead.bytes += int64(p.Result.Size)
			v.ahead.objects[p.Result.Key] = patchedObject{p.Result, old.depth + 1}
		}
		change(r)
		r.Stamp = stamp
		v.ahead.grown = r.Bytes - v.ahead.stored.Bytes
		v.countAhead(1)
	})
	all.space.count(&before.Content, -1)
	all.space.count(&v.Record().Content, 1)
}

func (v *View) countAhead(sign int64) {
	v.views.aheadBytes += sign * v.ahead.bytes
	v.views.space.excess.Add(sign * v.ahead.grown)
}

// replay takes an entry that an earlier process has made, if it follows from the view's record.
func (v *View) replay(entry *journalEntry) {
	if entry.From != v.Record().Stamp {
		return
	}
	next := *v.Record()
	if entry.Record == nil {
		content := next.Content
		content.Version, content.Digest, content.Bytes, content.Index, content.Quiet = entry.Version, entry.Digest, entry.Bytes, entry.Index, entry.Quiet
		(&Commit{Content: content, CurrentAt: time.UnixMilli(entry.CurrentAt)}).apply(&next)
	} else if next = (Record{}); json.Unmarshal(entry.Record, &next) != nil {
		return
	}
	next.Resource = v.Record().Resource
	patches := make([]Patch, len(entry.Patches))
	for i, p := range entry.Patches {
		result, err := decodeObject(p.Object)
		if err != nil {
			return
		}
		patches[i] = Patch{p.Base, result, p.Delta}
	}
	v.advance(entry.To, patches, func(r *Record) { *r = next })
}

// putAhead gives the view's rows what only the journal has, but for some keys. caughtUp must follow the transaction.
func (v *View) putAhead(t *tx, skip func(key string) bool) error {
	for key, o := range v.aheadObjects() {
		if skip(key) {
			continue
		}
		if err := v.putMember(t, o, false, false); err != nil {
			return err
		}
	}
	return nil
}

// eraseDeleted has the journal lose its text of the objects that a commit may have taken out of the view.
func (v *View) eraseDeleted(c *Commit, before *Record) {
	j := &v.views.disk.journal
	replaced := c.Whole && before.Objects > 0 && j.patched.Len() > 0
	if v.journals() && (replaced || j.patched.HasAny(c.Delete...)) {
		j.foldSoon()
	}
}

// caughtUp hears that the journal's entries for the view are of no more use.
func (v *View) caughtUp() {
	v.marking.Lock()
	defer v.marking.Unlock()
	if v.ahead != nil {
		v.countAhead(-1)
		v.ahead = nil
	}
}
