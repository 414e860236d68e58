package mirror

import (
	"iter"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// usualObject is the index memory that is expected of an object before it has come.
const usualObject = 256

// staging is what an unfinished catch-up has brought: the bodies on disk, the rest in
// memory. It outlasts connections, so a large catch-up survives a bad link.
type staging struct {
	replica *Replica
	room    Room
	objects snapshot.Overlay
	memory  *holding
	// lost are objects of the view whose bodies are damaged. They count as missing until they come again.
	lost sets.Set[string]
}

func newStaging(r *Replica, room Room) *staging {
	return &staging{replica: r, room: room, objects: snapshot.Overlay{}, memory: r.hold(room)}
}

// held returns the committed objects with the staged ones over them.
func (s *staging) held() iter.Seq[*store.Object] {
	return s.replica.Loaded().Objects(snapshot.Range{}, s.objects)
}

func (s *staging) want(outline protocol.Hashes) *protocol.Want {
	return record.Want(func(yield func(string, protocol.Digest) bool) {
		for o := range s.held() {
			if !yield(o.Key, o.Digest) {
				return
			}
		}
	}, outline)
}

// reserve makes room for an offer, or fails before anything is fetched.
func (s *staging) reserve(offer *protocol.Offer) error {
	const beyondAnyBudget = 1 << 50
	s.memory.size = s.replica.IndexMemory() + s.memory.bytes
	trial := *s.memory
	trial.bytes = 0
	if err := trial.grow(int64(min(offer.Objects, beyondAnyBudget)) * usualObject); err != nil { //nolint:gosec // bounded right here
		return err
	}
	trial.release()
	return withRoom(s.room, func() error { return s.replica.Disk.Reserve(int64(min(offer.Bytes, beyondAnyBudget))) }) //nolint:gosec // likewise
}

func (s *staging) add(fresh []*record.Record, borrowed []*store.Object) error {
	var staged []*store.Object
	err := withRoom(s.room, func() (err error) {
		staged, err = s.replica.Disk.Stage(fresh, borrowed)
		return err
	})
	for _, o := range staged {
		if err := s.memory.grow(o.Memory()); err != nil {
			return err
		}
		s.objects[o.Key] = o
	}
	return err
}

// complete drops what the snapshot lacks, and returns the digest of what is left.
func (s *staging) complete(drop protocol.Hashes) (digest protocol.Digest) {
	dropped := sets.New(drop...)
	var keys []string
	for o := range s.held() {
		if dropped.Has(o.Digest.Hash()) {
			keys = append(keys, o.Key)
		} else {
			digest = digest.Plus(o.Digest)
		}
	}
	for _, key := range keys {
		s.objects[key] = nil
	}
	return digest
}

// clear forgets what has come.
func (s *staging) clear() {
	s.memory.release()
	s.replica.Disk.Unstage()
	s.objects = snapshot.Overlay{}
	for key := range s.lost {
		s.objects[key] = nil
	}
}
