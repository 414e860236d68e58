package catalog

import (
	"slices"

	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

// older returns the views that could answer in a view's place with an older state. They must go when it does.
func (e *evictor) older(v *view) []*view {
	group := []*view{v}
	for i := 0; i < len(group); i++ {
		for _, other := range e.before(group[i]) {
			if !slices.Contains(group, other) && !other.agreesWith(group[i]) {
				group = append(group, other)
			}
		}
	}
	return group[1:]
}

// before returns the overlapping views that stand still before a view's last change.
func (e *evictor) before(v *view) []*view {
	changedAt := rank{v.record().Epoch, v.record().Since}
	return slices.DeleteFunc(e.index.overlapping(v.scope, false), func(other *view) bool {
		return !other.stored() || other.rank().compare(changedAt) >= 0 || other.peek().live()
	})
}

// agreesWith says that the other view is of one object, and that this one has the same to say of it.
func (v *view) agreesWith(other *view) bool {
	namespace, name := other.scope.Exact(selector.NamespaceField), other.scope.Exact(selector.NameField)
	told := other.record()
	if name == "" || told.Resource.Namespaced && namespace == "" || told.Epoch != v.record().Epoch {
		return false
	}
	var held protocol.Digest
	err := v.replica.Disk.Part(namespace, name, func(o *store.Object) error {
		held = held.Plus(o.Digest)
		return nil
	})
	return err == nil && held == told.Digest
}

// markOlder is for the older views that cannot go with one, as they are in use or need its room. They must not answer in its place.
func (e *evictor) markOlder(leaving *view) {
	told := leaving.record()
	var marked []*store.View
	for _, v := range e.before(leaving) {
		if v.record().Epoch == told.Epoch && !v.agreesWith(leaving) {
			v.replica.Disk.Miss(protocol.Written{Scope: leaving.scope.Scope(), Version: told.Since})
			marked = append(marked, v.replica.Disk)
		}
	}
	if len(marked) > 0 {
		_ = e.disk.SaveMarks(marked...) // the store's health reports it
	}
}

// raiseFloors keeps the views that outlive a newer one from catching up, through a cloud that lags, to a state between the two.
func (e *evictor) raiseFloors(removed *view) {
	told := removed.record()
	var raised []*store.View
	for _, v := range e.before(removed) {
		if stored := v.record(); stored.Epoch == told.Epoch && stored.Floor < told.Since {
			v.replica.Disk.Mark(func(marks *store.Marks) { marks.Floor = max(marks.Floor, told.Since) })
			raised = append(raised, v.replica.Disk)
		}
	}
	if len(raised) > 0 {
		_ = e.disk.SaveMarks(raised...) // the store's health reports it
	}
}
