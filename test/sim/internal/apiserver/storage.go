package apiserver

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"sort"
	"strconv"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// change has no old object for a creation, and no new one for a deletion.
type change struct {
	version  uint64
	at       time.Time
	old, new *object
}

// history is all that has happened to one resource. Compaction only hides it.
type history struct {
	current map[string]*object
	changes []change
	// grown is closed and replaced with each change.
	grown chan struct{}
}

func (h *history) after(version uint64) []change {
	return h.changes[sort.Search(len(h.changes), func(i int) bool { return h.changes[i].version > version }):]
}

// storage is etcd: one version for all resources.
type storage struct {
	mu                 sync.Mutex
	version, compacted uint64
	histories          map[*resource]*history
}

func newStorage() *storage {
	s := &storage{version: 1, histories: map[*resource]*history{}}
	for _, r := range resources {
		s.histories[r] = &history{current: map[string]*object{}, grown: make(chan struct{})}
	}
	return s
}

// commit makes changes at one version. The caller holds mu.
func (s *storage) commit(r *resource, changes ...change) {
	h := s.histories[r]
	s.version++
	for _, c := range changes {
		c.version, c.at = s.version, time.Now()
		if c.new == nil {
			delete(h.current, c.old.key())
		} else {
			c.new = c.new.at(s.version)
			h.current[c.new.key()] = c.new
		}
		h.changes = append(h.changes, c)
	}
	close(h.grown)
	h.grown = make(chan struct{})
}

func (s *storage) get(r *resource, namespace, name string) (*object, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.find(r, namespace, name)
}

// find is get for a caller that holds mu.
func (s *storage) find(r *resource, namespace, name string) (*object, error) {
	if o := s.histories[r].current[namespace+"/"+name]; o != nil {
		return o, nil
	}
	return nil, apierrors.NewNotFound(r.groupResource(), name)
}

func (s *storage) create(r *resource, o *object) (*object, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.histories[r].current[o.key()] != nil {
		return nil, apierrors.NewAlreadyExists(r.groupResource(), o.meta.Name)
	}
	o.meta.UID = types.UID(fmt.Sprintf("00000000-0000-4000-8000-%012d", s.version))
	o.meta.CreationTimestamp = metav1.Now()
	s.commit(r, change{new: o})
	return s.find(r, o.meta.Namespace, o.meta.Name)
}

// update stores nothing if nothing changes.
func (s *storage) update(r *resource, namespace, name string, edit func(*object) (*object, error)) (*object, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old, err := s.find(r, namespace, name)
	if err != nil {
		return nil, err
	}
	next, err := edit(old)
	if err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	if expected := next.meta.ResourceVersion; expected != "" && expected != old.meta.ResourceVersion {
		return nil, apierrors.NewConflict(r.groupResource(), name, fmt.Errorf("the object has been modified since version %s", expected))
	}
	next.meta.Namespace, next.meta.Name, next.meta.UID, next.meta.CreationTimestamp = namespace, name, old.meta.UID, old.meta.CreationTimestamp
	if version, _ := strconv.ParseUint(old.meta.ResourceVersion, 10, 64); !bytes.Equal(next.at(version).item, old.item) {
		s.commit(r, change{old: old, new: next})
	}
	return s.find(r, namespace, name)
}

// remove deletes those of the names that exist at one version, which it returns with the objects.
func (s *storage) remove(r *resource, namespace string, names ...string) (version uint64, removed []*object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var changes []change
	for _, name := range names {
		if old, err := s.find(r, namespace, name); err == nil {
			changes, removed = append(changes, change{old: old}), append(removed, old)
		}
	}
	if len(changes) == 0 {
		return 0, nil
	}
	s.commit(r, changes...)
	return s.version, removed
}

// list returns the objects at a version, or at the latest for 0, in the order of their keys.
func (s *storage) list(r *resource, version uint64) ([]*object, uint64, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if version == 0 {
		version = s.version
	}
	if version < s.compacted {
		return nil, 0, tooOld(version)
	}
	h := s.histories[r]
	state := maps.Clone(h.current)
	for _, c := range slices.Backward(h.after(version)) {
		if c.old == nil {
			delete(state, c.new.key())
		} else {
			state[c.old.key()] = c.old
		}
	}
	objects := make([]*object, 0, len(state))
	for _, key := range slices.Sorted(maps.Keys(state)) {
		objects = append(objects, state[key])
	}
	return objects, version, nil
}

func tooOld(version uint64) error {
	return apierrors.NewResourceExpired(fmt.Sprint("too old resource version: ", version))
}

// news is what has happened to a resource after some version, up to the latest.
type news struct {
	changes           []change
	latest, compacted uint64
	more              <-chan struct{}
}

func (s *storage) since(r *resource, version uint64) news {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.histories[r]
	return news{h.after(version), s.version, s.compacted, h.grown}
}

func (s *storage) compact() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.compacted = s.version
}
