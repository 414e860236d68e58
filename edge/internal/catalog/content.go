package catalog

import (
	"cmp"
	"slices"
	"time"

	"github.com/metarelay/metarelay/edge/internal/snapshot"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// trustedFor is the age up to which an answer has no warning. The cloud's own watch may be ten seconds older than the node knows.
const trustedFor = 20 * time.Second

func (v *view) record() *store.Record { return v.replica.Disk.Record() }

func (v *view) stored() bool { return v.record().Version != 0 }

func (v *view) wide() bool { return v.scope.Exact(selector.NameField) == "" }

// rank orders the views of one resource by how far they are.
type rank struct{ epoch, version uint64 }

func (r rank) compare(other rank) int {
	return cmp.Or(cmp.Compare(r.epoch, other.epoch), cmp.Compare(r.version, other.version))
}

func (v *view) rank() rank { return rank{v.record().Epoch, v.replica.Version()} }

// serves says whether the view, once stored, can answer any read of a scope and form.
func (v *view) serves(scope *selector.Selector, metadata bool) bool {
	switch {
	case v.is(scope, metadata):
		return true
	case v.metadata && !metadata || !v.scope.Contains(scope):
		return false
	case !v.metadata:
		return true
	}
	_, err := scope.Beyond(v.scope).Bind(&protocol.Resource{Namespaced: true, Fields: []protocol.Field{{Name: selector.NamespaceField}}})
	return err == nil
}

// missed returns the marks that say that the view is behind within a scope.
func (v *view) missed(scope *selector.Selector) []protocol.Written {
	return slices.DeleteFunc(slices.Clone(v.record().Missed), func(w protocol.Written) bool {
		part, err := selector.Parse(w.Scope)
		return err == nil && !part.InVersion(scope.GVR().Version).Overlaps(scope)
	})
}

// Age is how far an answer may trail the cluster.
type Age struct {
	// CurrentAt is when its view was last known to be current at the apiserver.
	CurrentAt time.Time
	// Stale says that the client must be told.
	Stale bool
}

// Since is an age as it is told, in whole seconds. It rounds up, as the cloud's part may already make it ten seconds too low.
func Since(currentAt time.Time) time.Duration {
	return (time.Since(currentAt) + time.Second - 1).Truncate(time.Second)
}

func (v *view) age() Age {
	u := v.peek()
	if u.mirror == nil {
		return Age{byOlderClock(v.record().CurrentAt), true}
	}
	link, _ := v.catalog.options.Uplink.State()
	currentAt := byOlderClock(u.mirror.CurrentAt())
	return Age{currentAt, !u.live() || !link.Reaches() || time.Since(currentAt) > trustedFor}
}

// byOlderClock lets a time count by the wall clock if that makes it older: the monotonic one stops while the machine sleeps.
func byOlderClock(t time.Time) time.Time {
	if time.Since(t.Round(0)) > time.Since(t)+time.Second {
		return t.Round(0)
	}
	return t
}

// filter picks a scope's objects from among the view's. It is nil if that is all of them.
func (v *view) filter(scope *selector.Selector, resource *protocol.Resource) (snapshot.Filter, error) {
	if scope.Scope() == v.scope.Scope() {
		return nil, nil
	}
	matcher, err := scope.Beyond(v.scope).Bind(resource)
	if err != nil {
		return nil, protocol.Unsupported.Because(err.Error())
	}
	bodies := v.catalog.options.Store.Bodies
	return func(o *store.Object) (bool, error) {
		if !matcher.MatchesLabels(&o.Labels) {
			return false, nil
		}
		fields := selector.Object{Node: o.Node}
		fields.Namespace, fields.Name = o.Names()
		if matcher.ReadsJSON() {
			var err error
			if fields.JSON, err = bodies.JSON(o); err != nil {
				return false, err
			}
		}
		return matcher.MatchesFields(&fields), nil
	}, nil
}

// rangeOf is the keys among which a scope's objects lie.
func rangeOf(scope *selector.Selector, resource *protocol.Resource) snapshot.Range {
	namespace, name := scope.Exact(selector.NamespaceField), scope.Exact(selector.NameField)
	switch {
	case !resource.Namespaced:
		return snapshot.Range{Prefix: name}
	case namespace == "":
		return snapshot.Range{}
	}
	return snapshot.Range{Prefix: namespace + "/" + name}
}
