package view

import (
	"context"
	"errors"
	"fmt"
	"time"

	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// Events that have piled up share a transaction, up to these bounds.
const (
	eventsPerCommit = 512
	bytesPerCommit  = 4 << 20
)

// receiver applies the frames of one stream to a view.
type receiver struct {
	*follower
	stream *uplink.Stream
	once   bool
	floor  uint64

	// Events that are not committed yet, and their net effect.
	entries      []*entry
	pending      overlay
	pendingBytes int

	// differing is set from Snapshot to Commit.
	differing bool
	// skipped is the version of a Commit that changed nothing, and that a mere check need not store.
	skipped uint64
	polled  bool
}

func (r *receiver) run(ctx context.Context) error {
	for {
		frame, err := r.stream.TryNext()
		if frame != nil {
			if err = r.handle(frame); err == nil && len(r.entries) < eventsPerCommit && r.pendingBytes < bytesPerCommit {
				continue
			}
		}
		if failed := r.flush(); failed != nil {
			return failed
		}
		if err != nil {
			return err
		}
		if frame != nil {
			continue
		}
		if err := r.attend(); err != nil {
			return err
		}
		select {
		case <-r.stream.Ready():
		case <-r.poked:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// diverged ends the stream. The next one finds the difference.
func (r *receiver) diverged(how string) error {
	klog.ErrorS(nil, "A view differs from the cloud's, and will be repaired", "scope", r.view.selector.String(), "how", how)
	r.view.manager.metrics.repairs.Inc()
	return protocol.Interrupted.Because(how)
}

func (r *receiver) handle(frame protocol.Frame) error {
	switch f := frame.(type) {
	case *protocol.Resource:
		r.resource = f
		return nil
	case *protocol.Snapshot:
		return r.onSnapshot(f)
	case *protocol.Chunk:
		return r.onChunk(f)
	case *protocol.Commit:
		return r.onCommit(f)
	}
	if r.content == nil || r.differing {
		return fmt.Errorf("the cloud sent %T before the view had a state", frame)
	}
	switch f := frame.(type) {
	case *protocol.Put:
		object, err := record.Parse(f.Object)
		if err != nil {
			return err
		}
		return r.onEvent(Change{r.current(object.Key), object, object.Version})
	case *protocol.Patch:
		return r.onPatch(f)
	case *protocol.Remove:
		if old := r.current(f.Key); old != nil {
			return r.onEvent(Change{Old: old, Version: f.Version})
		}
		return r.diverged("a removal names an object that the view lacks")
	case *protocol.Progress:
		return r.onProgress(f.Version, nil)
	case *protocol.Live:
		return r.onProgress(f.Version, &f.Digest)
	}
	return nil
}

// current needs no lock: only the follower changes the objects.
func (r *receiver) current(key string) *record.Record {
	if object, changed := r.pending[key]; changed {
		return object
	}
	return r.content.get(key)
}

func (r *receiver) onPatch(p *protocol.Patch) error {
	old := r.current(p.Key)
	if old == nil {
		return r.diverged("a patch names an object that the view lacks")
	}
	json, err := protocol.Apply(old.JSON, p.Delta)
	if err != nil {
		return r.diverged("a patch does not fit")
	}
	object, err := record.Parse(json)
	if err != nil || object.Digest.Check() != p.Check {
		return r.diverged("a patch gives another object than the cloud's")
	}
	return r.onEvent(Change{old, object, object.Version})
}

func (r *receiver) onEvent(c Change) error {
	r.entries = append(r.entries, &entry{to: c.Version, changes: []Change{c}})
	r.pending[c.key()] = c.New
	r.pendingBytes += c.New.Size()
	return nil
}

func (r *receiver) flush() error {
	if len(r.entries) == 0 {
		return nil
	}
	entries, changed := r.entries, r.pending
	r.entries, r.pending, r.pendingBytes = nil, overlay{}, 0
	return r.commit(update{entries: entries, changed: changed, version: entries[len(entries)-1].to})
}

// onProgress notes that the view has everything up to a version. That is
// committed only if somebody waits for it, which spares an idle node's disk.
func (r *receiver) onProgress(version uint64, digest *protocol.Digest) error {
	if err := r.flush(); err != nil {
		return err
	}
	v, m := r.view, r.view.manager
	m.mu.Lock()
	same := digest == nil || *digest == v.stored.Digest
	due := r.resource != v.stored.Resource || r.skipped == 0 && version > v.stored.Version && v.wanted > v.stored.Version
	// A cloud that answers from below the floor has found that the cluster was restored.
	restored := digest != nil && version < r.floor
	m.mu.Unlock()
	if !same {
		return r.diverged("the digests differ")
	}
	if due || restored {
		if err := r.commit(update{version: version, restored: restored}); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	defer v.notify()
	if r.skipped == 0 {
		v.heard = max(v.heard, version)
	}
	if digest == nil || v.follower != r.follower {
		return nil
	}
	r.unstage()
	r.staging, r.polled, r.floor = false, false, 0
	v.reports++
	v.stored.CurrentAt, v.unmarked, v.wanted, v.problem = time.Now(), true, 0, nil
	switch {
	case r.onlyCheck:
		v.sleep()
	case r.once || v.live && v.behind():
		// A new subscription is live for good, and makes the cloud reach the version that the view needs.
		return protocol.Interrupted.Because("the view needs more than this stream gives")
	default:
		v.live, v.patientUntil = true, time.Time{}
	}
	return nil
}

// attend does what readers and the resync have asked for.
func (r *receiver) attend() error {
	v, m := r.view, r.view.manager
	m.mu.Lock()
	stored, live := v.stored, v.live
	verify, wanted := r.verify && r.content != nil, v.wanted > v.stored.Version
	r.verify = false
	m.mu.Unlock()
	if live && (verify || wanted) && !r.polled {
		r.polled = true
		r.stream.Send(&protocol.Poll{})
	}
	if !verify || !errors.Is(m.store.Verify(stored), store.ErrLost) {
		return nil
	}
	klog.ErrorS(nil, "A view differs on disk, and will be written again", "scope", v.selector.String())
	m.metrics.repairs.Inc()
	return r.commit(update{version: stored.Version, whole: true})
}
