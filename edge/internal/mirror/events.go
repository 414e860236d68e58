package mirror

import (
	"errors"
	"slices"
	"strings"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Events that have piled up share a transaction, up to these bounds.
const (
	eventsPerCommit = 512
	bytesPerCommit  = 1 << 20
)

// divergence is a way in which a view differs from the cloud's. The next subscription finds the difference.
type divergence string

func (d divergence) Error() string { return string(d) }

// events gathers the events that are not committed yet.
type events struct {
	replica *Replica
	steps   []*snapshot.Step
	bodies  []*record.Record
	bytes   int
	// patches has the steps that are a patch of one object against itself.
	patches []store.Patch
	// latest is the newest record of each key that has changed, or nil for a removal.
	latest map[string]*record.Record
	// objects is the same, as the index has it.
	objects snapshot.Overlay
	// open is removals that others of the same version may follow.
	open *snapshot.Step
}

func (e *events) full() bool { return len(e.steps) >= eventsPerCommit || e.bytes >= bytesPerCommit }

func (e *events) current(key string) *store.Object {
	if o, changed := e.objects[key]; changed {
		return o
	}
	return e.replica.Loaded().Get(key)
}

func (e *events) put(p *protocol.Put) error {
	r, err := record.Parse(p.Object)
	if err == nil {
		e.add(r)
	}
	return err
}

func (e *events) patch(p *protocol.Patch) error {
	base, err := e.baseOf(p)
	if err != nil {
		return err
	}
	json, err := protocol.Apply(base, p.Delta)
	if err != nil {
		return divergence("a patch does not fit")
	}
	r, err := record.Parse(json)
	if err != nil || r.Digest.Check() != p.Check {
		return divergence("a patch gives another object than the cloud's")
	}
	old := e.current(p.Key)
	e.add(r)
	if p.Sibling == "" && r.Key == p.Key {
		e.patches = append(e.patches, store.Patch{Base: old.Digest, Result: e.current(p.Key), Delta: p.Delta})
	}
	return nil
}

func (e *events) baseOf(p *protocol.Patch) ([]byte, error) {
	if p.Sibling == "" {
		return e.bodyOf(p.Key)
	}
	namespace, _, _ := strings.Cut(p.Key, "/")
	sibling, err := e.bodyOf(record.Key(namespace, p.Sibling))
	if err != nil || e.current(p.Key) == nil {
		return sibling, err
	}
	old, err := e.bodyOf(p.Key)
	return slices.Concat(old, sibling), err
}

func (e *events) bodyOf(key string) ([]byte, error) {
	if r := e.latest[key]; r != nil {
		return r.JSON, nil
	}
	o := e.current(key)
	if o == nil {
		return nil, divergence("a patch names an object that the view lacks")
	}
	json, err := e.replica.Bodies.JSON(o)
	if err != nil {
		return nil, errors.Join(store.ErrLost, err)
	}
	return json, nil
}

func (e *events) add(r *record.Record) {
	e.closeStep()
	change := snapshot.Change{Old: e.current(r.Key), New: store.ObjectOf(r)}
	e.note(change, r)
	e.steps = append(e.steps, &snapshot.Step{To: r.Version, Changes: []snapshot.Change{change}})
	e.bodies = append(e.bodies, r)
	e.bytes += r.Size()
}

func (e *events) remove(f *protocol.Remove) error {
	if e.open != nil && e.open.To != f.Version {
		e.closeStep()
	}
	old := e.current(f.Key)
	if old == nil {
		return divergence("a removal names an object that the view lacks")
	}
	if e.open == nil {
		e.open = &snapshot.Step{To: f.Version}
	}
	e.open.Changes = append(e.open.Changes, snapshot.Change{Old: old})
	e.note(snapshot.Change{Old: old}, nil)
	if !f.More {
		e.closeStep()
	}
	return nil
}

func (e *events) note(c snapshot.Change, r *record.Record) {
	if e.objects == nil {
		e.objects, e.latest = snapshot.Overlay{}, map[string]*record.Record{}
	}
	e.objects[c.Key()], e.latest[c.Key()] = c.New, r
}

func (e *events) closeStep() {
	if e.open != nil {
		e.steps, e.open = append(e.steps, e.open), nil
	}
}

// take returns the update of the complete steps, or nil if there are none.
func (e *events) take() *update {
	if len(e.steps) == 0 {
		return nil
	}
	present := e.replica.Loaded()
	version := present.Version
	for _, step := range e.steps {
		if step.To <= version {
			step.Kind, step.To = snapshot.LateEvents, version
		}
		version = step.To
	}
	u := &update{next: present.Next(present.Resource, version, e.steps...), steps: e.steps, bodies: e.bodies}
	if len(e.patches) == len(e.steps) {
		u.patches = e.patches
	}
	*e = events{replica: e.replica, open: e.open}
	if e.open != nil {
		for _, removal := range e.open.Changes {
			e.note(removal, nil)
		}
	}
	return u
}
