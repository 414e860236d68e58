package catalog

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/fields"

	"github.com/metarelay/metarelay/edge/internal/mirror"
	"github.com/metarelay/metarelay/edge/internal/store"
	"github.com/metarelay/metarelay/edge/internal/uplink"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

const (
	// The cloud tells a live view of a write before it answers, so the view is asked only after askAfter.
	askAfter = 250 * time.Millisecond
	// A write's answer waits backlogWait for a live view, and writeWait for one that has to catch up.
	backlogWait, writeWait = time.Minute, 5 * time.Second
	// A write may have so many dormant views refreshed, each for this much and twice its object.
	refreshesPerWrite, refreshesAtOnce, refreshPerWrite = 256, 16, 4 << 10
)

// write is one thing that a request has changed, or that an answer has shown.
type write struct {
	*Catalog
	protocol.Written
	scope *selector.Selector
	// size is that of the request.
	size int64

	mu sync.Mutex
	// reflecting are the views that have it, or that it does not concern.
	reflecting map[*view]bool
}

// Written returns nil when no read can miss a write that the apiserver has made: each view that it
// touches has committed it, or is marked as behind. If the link is lost first, the write must not be
// acknowledged. In return, the views stay as they are for the outage.
func (c *Catalog) Written(ctx context.Context, writes []protocol.Written, size int) error {
	for _, written := range writes {
		w := c.newWrite(written)
		if w == nil {
			continue
		}
		w.size = int64(size)
		if err := w.await(ctx); err != nil {
			return err
		}
		// Some views may have been made meanwhile.
		w.mark(c.index.overlapping(w.scope, true))
	}
	return nil
}

// Answered hears that a caller has had a scope from the apiserver at a version, or 0 if that is not known.
// No view may answer the same read with an older state after that.
func (c *Catalog) Answered(scope *selector.Selector, version uint64) {
	c.newWrite(protocol.Written{Scope: scope.Scope(), Version: version}).mark(c.answering(scope))
}

// Forwarding hears that a caller is about to have a scope from the apiserver.
func (c *Catalog) Forwarding(scope *selector.Selector) { c.unheld.note(scope.GVR().GroupResource()) }

// answering returns the views that could answer a read of a scope.
func (c *Catalog) answering(scope *selector.Selector) []*view {
	isName := scope.Exact(selector.NameField) != ""
	return slices.DeleteFunc(c.index.overlapping(scope, false), func(v *view) bool { return !isName && !v.scope.Contains(scope) })
}

// MayAnswer says whether a stored view could answer a read of a scope.
func (c *Catalog) MayAnswer(scope *selector.Selector) bool {
	return slices.ContainsFunc(c.answering(scope), (*view).stored)
}

func (c *Catalog) newWrite(written protocol.Written) *write {
	scope, err := selector.Parse(written.Scope)
	if err != nil {
		return nil
	}
	c.floors.raise(scope.GVR().GroupResource(), written.Version)
	if written.Version == 0 {
		c.unheld.note(scope.GVR().GroupResource())
	} else {
		c.unheld.noteWrite(scope.GVR().GroupResource())
	}
	return &write{Catalog: c, Written: written, scope: scope, reflecting: map[*view]bool{}}
}

func (w *write) await(ctx context.Context) error {
	touched := w.index.overlapping(w.scope, true)
	touched = slices.DeleteFunc(touched, func(v *view) bool { return w.Version == 0 || !v.stored() || w.reflectedIn(v) })
	if len(touched) == 0 {
		return nil
	}
	slices.SortFunc(touched, func(a, b *view) int { return b.record().UsedAt.Compare(a.record().UsedAt) })
	ctx, done := w.options.Uplink.Guard(ctx, 0)
	defer done()
	w.bringForward(ctx, touched)
	if !w.options.Uplink.Online() && slices.ContainsFunc(touched, func(v *view) bool { return !w.reflectedIn(v) && !w.shadowed(v) }) {
		return uplink.ErrOffline
	}
	return nil
}

// bringForward returns when each of the views has the write, or has had its chance.
func (w *write) bringForward(ctx context.Context, views []*view) {
	refreshes := newWriteRefreshes(w)
	// The awake views go first, as they may then have the object for the view of its name.
	var named []*view
	var waiting sync.WaitGroup
	for _, v := range views {
		switch {
		case v.peek().life == awake:
			waiting.Go(func() { w.awaitView(ctx, v) })
		case v.wide():
			refreshes.start(ctx, v)
		default:
			named = append(named, v)
		}
	}
	waiting.Wait()
	for _, v := range named {
		if v.widerAndFurther() == nil && v.borrowAgain(w.Version) {
			w.noteReflecting(v)
		} else {
			refreshes.start(ctx, v)
		}
	}
	refreshes.wait()
}

func (w *write) reflectedIn(v *view) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Version != 0 && v.stored() && v.heard() >= w.Version {
		w.reflecting[v] = true
	}
	return w.reflecting[v]
}

// shadowed says that a view which reflects the write answers all that this one could, for as long as both are there.
func (w *write) shadowed(v *view) bool {
	return slices.ContainsFunc(w.index.near(v.scope), func(other *view) bool {
		return v.stored() && other.rank().compare(v.rank()) > 0 && other.serves(v.scope, v.metadata) && w.reflectedIn(other)
	})
}

func (w *write) awaitView(ctx context.Context, v *view) {
	// A mirror may stop on the way, and then a refresh takes over.
	const mirrors = 3
	reflects := false
	for range mirrors {
		m := w.mirrorOf(v)
		if m == nil {
			break
		}
		s := w.awaitMirror(ctx, v, m)
		reflects = s.Heard >= w.Version
		if reflects || s.Phase != mirror.Stopped || !s.Follow && s.Problem != nil || ctx.Err() != nil {
			break
		}
	}
	if reflects || w.outside(ctx, v) {
		w.noteReflecting(v)
	}
}

func (w *write) noteReflecting(v *view) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reflecting[v] = true
}

func (w *write) mirrorOf(v *view) *mirror.Mirror {
	u, stored := v.peek(), v.record()
	if u.mirror != nil {
		return u.mirror
	}
	allowance := refreshPerWrite + 2*max(w.size, stored.Bytes/int64(max(stored.Objects, 1)))
	// One refresh that failed for its size stands for the later ones, until the view is read or checked.
	if errors.Is(u.problem, mirror.ErrCostly) || mirror.OverBudget(u.problem) || v.wide() && w.refreshes.left() < refreshPerWrite {
		return nil
	}
	// A write pays for the view of its own name. Others draw on the refresh budget.
	return v.refresh(w.Version, allowance, v.wide())
}

func (w *write) awaitMirror(ctx context.Context, v *view, m *mirror.Mirror) *mirror.Status {
	// The apiserver has just taken the write, so it will hardly stay unavailable. Once it has, later writes do not wait.
	hopeful := len(v.record().Missed) == 0
	stuck := func(s *mirror.Status) bool {
		passes := protocol.Unavailable.Is(s.Problem) || s.Unsynced() != nil && s.Unsynced().Brief
		return s.Problem != nil && (!hopeful || !passes)
	}
	if hopeful {
		m.Retry()
	}
	within := func(limit time.Duration, or func(*mirror.Status) bool) *mirror.Status {
		ctx, cancel := context.WithTimeout(ctx, limit)
		defer cancel()
		return m.Await(ctx, func(s *mirror.Status) bool { return s.Heard >= w.Version || stuck(s) || or(s) })
	}
	notLive := func(s *mirror.Status) bool { return s.Phase != mirror.Live }
	if s := within(askAfter, notLive); s.Heard >= w.Version {
		return s
	}
	m.Require(w.Version)
	within(backlogWait, notLive)
	return within(writeWait, func(*mirror.Status) bool { return false })
}

// outside says that the written object is not in a view with a selector, and would not be if that caught up.
func (w *write) outside(ctx context.Context, v *view) bool {
	scope, name := v.scope.Scope(), w.scope.Exact(selector.NameField)
	if name == "" || scope.Labels == "" && (scope.Fields == "" || v.scope.Exact(selector.NameField) != "") || ctx.Err() != nil {
		return false
	}
	scope.Namespace = w.Scope.Namespace
	scope.Fields = strings.TrimPrefix(scope.Fields+","+fields.OneTermEqualSelector(selector.NameField, name).String(), ",")
	one, err := selector.Parse(scope)
	if err != nil || len(v.missed(one)) > 0 {
		return false
	}
	if held := v.seedFor(one); held == nil || len(held.Objects) > 0 {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, writeWait)
	defer cancel()
	confirmed, err := w.Confirm(ctx, one)
	return err == nil && confirmed.Empty
}

func (w *write) mark(views []*view) {
	var marked []*store.View
	for _, v := range views {
		if w.reflectedIn(v) || w.shadowed(v) || w.Version == 0 && !v.stored() {
			continue
		}
		missed := w.Written
		if missed.Version == 0 {
			missed.Version = v.heard() + 1
		}
		if v.replica.Disk.Miss(missed) {
			marked = append(marked, v.replica.Disk)
		}
		if m := v.peek().mirror; m != nil {
			m.Require(missed.Version)
			m.Want(missed.Version)
		}
	}
	if len(marked) > 0 {
		// On a failing disk the marks hold until the node stops, and the store's health says so.
		_ = w.options.Store.Views.SaveMarks(marked...)
	}
}
