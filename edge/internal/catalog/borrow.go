package catalog

import (
	"slices"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/pkg/selector"
)

// borrow answers a get from a view with a selector, or returns nil. Such a view cannot tell
// that a name is absent, but it can answer for an object that it has.
func (o *opening) borrow(all candidates) *Reader {
	q, online := o.q, o.options.Uplink.OnlineOrStarting()
	furthest, answers := all.furthest(), all.forState() != nil
	// One that is only as far as the others is of use if those are behind.
	needless := func(v *view) bool { return v.rank().compare(furthest) < 0 || v.rank() == furthest && answers }
	lenders := slices.DeleteFunc(o.index.overlapping(q.Scope, false), func(v *view) bool {
		return !v.stored() || v.metadata && !q.Metadata || needless(v) || v.behind(q) || online && !v.peek().live()
	})
	slices.SortFunc(lenders, func(a, b *view) int { return b.rank().compare(a.rank()) })
	for _, lender := range lenders {
		if reader := o.borrowFrom(lender, online); reader != nil {
			return reader
		}
	}
	return nil
}

// borrowFrom also stores the answer as a dormant view of its name. Otherwise the next get,
// after the object has left the lender, could find only an older one.
func (o *opening) borrowFrom(lender *view, online bool) *Reader {
	// The name's view is there first, so that no write can pass it by.
	name, err := o.obtain(o.q.Scope, lender.metadata, o.q.Caller)
	if err != nil {
		return nil
	}
	defer o.evictor.forgetIfEmpty(name)
	leave, joined := name.join(guest, o.q)
	if !joined {
		return nil
	}
	defer leave()
	reader, err := o.readAs(lender, guest)
	if err != nil {
		return nil
	}
	reader.fix()
	seed, err := reader.seed()
	if err == nil && len(seed.Objects) == 1 && name.remember(seed, online) {
		return reader
	}
	reader.Close()
	return nil
}

func (v *view) remember(seed *mirror.Seed, online bool) bool {
	stored := v.record()
	same := stored.Digest == seed.Objects[0].Digest
	if same && len(stored.Missed) == 0 {
		return true
	}
	seed.Quiet = store.Quiet{Since: seed.Version}
	adopted, err := v.replica.TryAdopt(seed, v.catalog.evictor.roomFor(v))
	// An awake view of the name with another object answers for itself. Offline, a node without room still serves what it has.
	return adopted && err == nil || !online && (adopted || same)
}

// borrowAgain brings a dormant view of one name to a version or beyond from a live view that has the object, and says
// whether it did. That spares the link a second copy of each change to a pod that its kubelet gets by name.
func (v *view) borrowAgain(version uint64) bool {
	// Several namespaces may have the name, and a lender only one of them.
	several := v.record().Resource.Namespaced && v.scope.Exact(selector.NamespaceField) == ""
	if v.wide() || several || v.peek().life != dormant {
		return false
	}
	for _, lender := range v.catalog.index.overlapping(v.scope, false) {
		if !lender.peek().live() || lender.metadata != v.metadata || lender.rank().compare(v.rank()) < 0 {
			continue
		}
		seed := lender.seedFor(v.scope)
		if seed != nil && len(seed.Objects) == 1 && len(seed.Missed) == 0 && seed.Version >= version && v.remember(seed, true) {
			return true
		}
	}
	return false
}
