package sites

import (
	"context"
	"maps"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/cloud/internal/collection"
	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// maxOrphans bounds the objects that are remembered to have no Service.
	maxOrphans = 4096
	// departedFor is how long a Service with a rule is remembered after its deletion.
	departedFor = time.Minute
)

// knowledge is how far a resource is known.
type knowledge int

const (
	unknown knowledge = iota
	known
	// withheld means that the cloud may not read the resource, and goes on with what it has.
	withheld
)

// services has the rule of each Service in one namespace, or in all. It shows no rule before the Nodes are known.
type services struct {
	// Fixed.
	collection *collection.Collection
	nodes      *nodes
	// changed is the topology's, and advanced fires at every step.
	changed  *signal
	advanced signal

	// Owned by run's goroutine.
	listed map[string]rule
	// confining counts the rules that confine. While there are any, releaseNodes is set.
	confining    int
	releaseNodes func()
	failures     failures

	mu      sync.RWMutex
	state   knowledge
	version uint64
	rules   map[string]rule
	// orphans has UIDs of objects, and departed keys of Services.
	orphans  sets.Set[string]
	departed map[string]time.Time
}

func newServices(from *collection.Collection, n *nodes, changed *signal) *services {
	return &services{collection: from, nodes: n, changed: changed, rules: map[string]rule{}, orphans: sets.New[string](), departed: map[string]time.Time{}}
}

func (s *services) run(ctx context.Context) {
	follow(ctx, s.collection, func(step *informer.Step) {
		s.apply(ctx, step)
		s.advanced.fire()
	})
}

func (s *services) apply(ctx context.Context, step *informer.Step) {
	switch step.Kind {
	case informer.Described:
		s.listed = map[string]rule{}
	case informer.Listed:
		s.listed[step.Record.Key] = ruleOf(step.Record.JSON)
	case informer.Synced:
		s.replace(ctx, step.Version)
	case informer.Changed:
		s.put(ctx, step.Record)
	case informer.Deleted:
		s.remove(step.Record)
	case informer.Bookmark:
		s.update(step.Version, func() {})
	case informer.End:
		s.fail(step.Err)
	case informer.Current, informer.Paused:
	}
}

func (s *services) update(version uint64, change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state, s.version = known, version
	change()
}

func (s *services) replace(ctx context.Context, version uint64) {
	confining := 0
	for key, r := range s.listed {
		if r.confines {
			confining++
		}
		if before, _ := s.ruleFor(key); r != before {
			r.logIfInvalid(key)
		}
	}
	if confining > 0 && s.holdNodes(ctx) != nil {
		return
	}
	s.update(version, func() { s.rules = s.listed })
	s.listed, s.failures = nil, failures{}
	s.count(confining - s.confining)
	s.changed.fire()
}

func (s *services) put(ctx context.Context, service *record.Record) {
	before, existed := s.ruleFor(service.Key)
	after := ruleOf(service.JSON)
	if after.confines && s.holdNodes(ctx) != nil {
		return
	}
	s.update(service.Version, func() { s.rules[service.Key] = after })
	if existed && before == after {
		return
	}
	after.logIfInvalid(service.Key)
	switch {
	case after.confines && !before.confines:
		s.count(1)
	case before.confines && !after.confines:
		s.count(-1)
	}
	s.changed.fire()
}

func (s *services) remove(service *record.Record) {
	before, _ := s.ruleFor(service.Key)
	s.update(service.Version, func() {
		delete(s.rules, service.Key)
		maps.DeleteFunc(s.departed, func(_ string, at time.Time) bool { return time.Since(at) > departedFor })
		if before.confines {
			s.departed[service.Key] = time.Now()
		}
	})
	if before.confines {
		s.count(-1)
		s.changed.fire()
	}
}

// holdNodes fails only when ctx has ended.
func (s *services) holdNodes(ctx context.Context) error {
	if s.releaseNodes == nil {
		s.releaseNodes = s.nodes.hold()
	}
	return s.nodes.await(ctx)
}

func (s *services) count(more int) {
	s.confining += more
	if s.confining == 0 && s.releaseNodes != nil {
		s.releaseNodes()
		s.releaseNodes = nil
	}
}

func (s *services) fail(err error) {
	if isForbidden(err) {
		s.mu.Lock()
		s.state = withheld
		s.mu.Unlock()
	}
	s.failures.log(err, "Cannot follow Services, so the annotation "+topologyAnnotation+" may have no effect")
}

func (s *services) ruleFor(key string) (r rule, exists bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	r, exists = s.rules[key]
	return r, exists
}

func (s *services) justDeparted(key string) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	at, departed := s.departed[key]
	return departed && time.Since(at) <= departedFor
}

// awaitList waits until the Services have been listed once.
func (s *services) awaitList(ctx context.Context) error {
	return s.advanced.until(ctx, func() bool {
		s.mu.RLock()
		defer s.mu.RUnlock()
		return s.state != unknown
	})
}

// covers says whether an object's Service is known, or known to have been absent at a version.
func (s *services) covers(ref Ref, version uint64) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	_, exists := s.rules[ref.service]
	return exists || s.version >= version || s.state == withheld || s.orphans.Has(ref.uid)
}

// awaitService is for an object that may have overtaken its Service, as the two come by different watches.
func (s *services) awaitService(ctx context.Context, ref Ref) error {
	if s.covers(ref, ref.version) {
		return nil
	}
	// If the question fails, the watch gets to the object's version in time.
	needed := ref.version
	switch version, err := s.lookUp(ctx, ref.service); {
	case err == nil && version == 0:
		s.noteOrphan(ref.uid)
		return nil
	case err == nil:
		needed = version
	}
	return s.advanced.until(ctx, func() bool { return s.covers(ref, needed) })
}

// lookUp returns a Service's present version, or 0 if there is none.
func (s *services) lookUp(ctx context.Context, key string) (uint64, error) {
	scope, err := scopeOf(s.collection.Target, key)
	if err != nil {
		return 0, err
	}
	versions, _, err := s.collection.Versions(ctx, scope)
	return versions[key], err
}

func (s *services) noteOrphan(uid string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.orphans) == maxOrphans {
		s.orphans.Clear()
	}
	s.orphans.Insert(uid)
}

// scopeOf returns the scope of one object.
func scopeOf(t collection.Target, key string) (*selector.Selector, error) {
	namespace, name, _ := strings.Cut(key, "/")
	return selector.Parse(protocol.Scope{
		Group: t.GVR.Group, Version: t.GVR.Version, Resource: t.GVR.Resource, Namespace: namespace, Fields: fields.OneTermEqualSelector(selector.NameField, name).String(),
	})
}
