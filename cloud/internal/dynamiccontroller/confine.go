package dynamiccontroller

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/metarelay/metarelay/cloud/internal/informer"
	"github.com/metarelay/metarelay/cloud/internal/sites"
	"github.com/metarelay/metarelay/internal/record"
	"github.com/metarelay/metarelay/pkg/protocol"
)

// The entry of an object that is confined to sites has it with no endpoints, as most nodes see it. So do the groups' digests.
// A node with endpoints in it gets an entry that is derived from that. An entry stays as it was made when the
// sites change. The object is stamped then, and the event of that write brings the new state.

const (
	// Changes of the topology within recheckAfter share one pass over the objects. After a long pass, that is so many times as long.
	recheckAfter, restPerRecheck = 50 * time.Millisecond, 10
	// stampWait is how long a catch-up waits for the events of stamps.
	stampWait = 2 * time.Second
)

// siting is what an entry of endpoints has beyond others.
type siting struct {
	ref sites.Ref
	// split is nil unless the object is confined.
	split *sites.Split
	// ambiguous says that a node may have had another text under this version, so its informers need the next.
	ambiguous bool
}

func (e *entry) split() *sites.Split {
	if e == nil || e.siting == nil {
		return nil
	}
	return e.siting.split
}

// seenFrom returns the entry itself for no site.
func (e *entry) seenFrom(site *sites.Site) *entry {
	if site == nil {
		return e
	}
	seen, json := *e, e.split().For(site)
	seen.digest, seen.kept = protocol.DigestOf(json), &kept{}
	seen.sizes[wholeObjects] = int32(len(json)) //nolint:gosec // objects are bounded
	seen.keep(json, formSet{wholeObjects: true})
	return &seen
}

// viewpoint is a node's site before an event and after it.
type viewpoint struct{ old, new *sites.Site }

func (e *event) viewpointOf(l *SelectorListener) viewpoint {
	return viewpoint{l.siteIn(e.old), l.siteIn(e.new)}
}

// siteIn returns nil if the listener gets the entry as it is. Metadata is the same for all sites.
func (l *SelectorListener) siteIn(e *entry) *sites.Site {
	if l.form == metadataOnly {
		return nil
	}
	return e.split().SiteOf(l.stream.Node)
}

// canWait says that a node would see nothing new but the marks of a write.
func (e *event) canWait(v viewpoint) bool {
	return e.old.split().Alike(v.old, e.new.split(), v.new) && !e.old.siting.ambiguous && !e.new.siting.ref.Restamps(e.old.siting.ref)
}

func (e *event) seenFrom(v viewpoint) *event {
	if v == (viewpoint{}) {
		return e
	}
	return &event{old: e.old.seenFrom(v.old), new: e.new.seenFrom(v.new), version: e.version}
}

// confiner is the part of a handler that follows the topology. It does nothing for a resource without endpoints.
type confiner struct {
	// Fixed.
	topology *sites.Topology
	kind     sites.Kind
	stamper  *stamper

	// Owned by the handler's goroutine.
	confined sets.Set[*entry]
	// outdated are the entries that wait for the event of a stamp.
	outdated sets.Set[*entry]
	changed  <-chan struct{}
	recheck  <-chan time.Time
	lastPass time.Duration
}

func newConfiner(h *CommonResourceEventHandler) *confiner {
	c := &confiner{topology: h.slot.center.topology, kind: sites.KindOf(h.slot.collection.GVR.GroupResource())}
	if c.kind != sites.Other {
		c.stamper, c.confined, c.outdated, c.changed = newStamper(h), sets.New[*entry](), sets.New[*entry](), c.topology.Changed()
	}
	return c
}

// admit passes each step on when its object's rule is known. So the handler never waits for that.
func (c *confiner) admit(ctx context.Context, from <-chan *informer.Step, to chan<- *informer.Step) {
	for {
		var s *informer.Step
		select {
		case s = <-from:
		case <-ctx.Done():
			return
		}
		if s.Kind == informer.Listed || s.Kind == informer.Changed {
			if err := c.topology.Await(ctx, c.kind.RefOf(s.Record.JSON)); err != nil {
				s = &informer.Step{Kind: informer.End, Err: err}
			}
		}
		select {
		case to <- s:
		case <-ctx.Done():
		}
		if s.Kind == informer.End {
			return
		}
	}
}

// site returns the record that an entry is made of.
func (c *confiner) site(r *record.Record) (*record.Record, *siting) {
	if c.kind == sites.Other {
		return r, nil
	}
	s := &siting{ref: c.kind.RefOf(r.JSON)}
	if s.split = c.topology.Split(c.kind, s.ref, r.JSON); s.split != nil {
		r, _ = record.Parse(s.split.For(nil)) // its name and version have been parsed before
	}
	return r, s
}

// replace swaps an entry for its successor. Either may be nil.
func (c *confiner) replace(old, next *entry) {
	c.confined.Delete(old)
	c.outdated.Delete(old)
	if next.split() != nil {
		c.confined.Insert(next)
	}
}

// listed finds what has changed while no handler was running.
func (c *confiner) listed(e *entry) {
	if e.siting != nil && !e.siting.ref.StampedFor(e.split()) {
		e.siting.ambiguous = true
		c.renew(e)
	}
}

// written sees to the stamp of an object that an event has brought.
func (c *confiner) written(e *event) {
	switch {
	case e.new == nil || e.new.siting == nil || e.new.siting.ref.StampedFor(e.new.split()):
	case e.old == nil:
		c.stamper.now(stampOrder{key: e.new.key})
	case c.topology.Outdated(e.old.siting.ref, e.old.split()):
		// The sites have just changed. A forwarded watch may have had this event before they did.
		c.stamper.now(stampOrder{key: e.new.key})
	default:
		c.stamper.later(stampOrder{key: e.new.key})
	}
}

func (c *confiner) renew(e *entry) {
	c.outdated.Insert(e)
	c.stamper.now(stampOrder{key: e.key, after: e.version})
}

func (c *confiner) scheduleRecheck() {
	c.changed, c.recheck = nil, time.After(max(recheckAfter, restPerRecheck*c.lastPass))
}

func (c *confiner) recheckAll(all *objects) {
	c.changed, c.recheck = c.topology.Changed(), nil
	if len(c.confined) == 0 && !c.topology.InUse() {
		return
	}
	began := time.Now()
	for _, e := range all.byKey {
		if !c.outdated.Has(e) && c.topology.Outdated(e.siting.ref, e.split()) {
			c.renew(e)
		}
	}
	c.lastPass = time.Since(began)
}

// shiftFor is what its site's endpoints add to the digest of a listener's group.
func (c *confiner) shiftFor(l *SelectorListener) (by protocol.Digest) {
	for e := range c.confined {
		if site := l.siteIn(e); site != nil && e.in(l.matcher) {
			by = by.Plus(e.seenFrom(site).digest).Minus(e.digest)
		}
	}
	return by
}

// awaitStamps spares a node another text under a version that it has, after the sites changed while no handler was running.
func (h *CommonResourceEventHandler) awaitStamps(ctx context.Context) {
	if h.confiner.kind == sites.Other {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, stampWait)
	defer cancel()
	_ = h.await(ctx, func() bool { return len(h.confiner.outdated) == 0 }) // the events follow the catch-up then
}

// unstamped shows the nodes an object's new state under its old version, since it cannot be given a new one.
func (h *CommonResourceEventHandler) unstamped(r *record.Record) {
	e := h.objects.byKey[r.Key]
	if e == nil || e.version != r.Version {
		return
	}
	h.confiner.outdated.Delete(e)
	if h.confiner.topology.Outdated(e.siting.ref, e.split()) {
		next := h.entryOf(r)
		next.siting.ambiguous = true
		h.reread(e, next)
	}
}

// FollowSites keeps a resource's objects stamped until ctx ends, for a watch that no listener serves.
func (c *HandlerCenter) FollowSites(ctx context.Context, gvr schema.GroupVersionResource, namespace string) error {
	t, err := c.targetOf(gvr, namespace)
	if err == nil {
		_, _, err = c.use(ctx, t)
	}
	return err
}
