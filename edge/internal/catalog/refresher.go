package catalog

import (
	"context"
	"maps"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"

	"github.com/metarelay/metarelay/edge/internal/mirror"
)

// refreshBudget is what dormant views may still cost the link. Half of a day's budget can be spent at once, and the other half as the day goes.
type refreshBudget struct{ limiter *rate.Limiter }

func newRefreshBudget(daily int64) *refreshBudget {
	burst := min(daily/2, 1<<30)
	return &refreshBudget{rate.NewLimiter(rate.Limit(float64(daily-burst)/(24*time.Hour).Seconds()), int(burst))}
}

func (b *refreshBudget) left() int64 { return int64(b.limiter.Tokens()) }

func (b *refreshBudget) spend(bytes int64) {
	b.limiter.ReserveN(time.Now(), int(min(bytes, int64(b.limiter.Burst()))))
}

// leastRefresh is about what it costs to learn that nothing has changed.
const leastRefresh = 1 << 10

// refresher does the resync: it compares each view with the disk and the cloud when its time has come.
type refresher struct{ *Catalog }

func (r *refresher) run(ctx context.Context) error {
	// orphaned are the views that nobody had a right to at their last check.
	orphaned := map[*view]bool{}
	for r.options.Uplink.AwaitOnline(ctx) == nil {
		due := slices.DeleteFunc(r.index.all(), func(v *view) bool { return !v.stored() || time.Now().UnixNano() < v.checkAt.Load() })
		// If the budget does not do for all, it goes to those that were read last.
		slices.SortFunc(due, func(a, b *view) int { return b.record().UsedAt.Compare(a.record().UsedAt) })
		for _, v := range due {
			if link, _ := r.options.Uplink.State(); link.Reaches() && ctx.Err() == nil {
				v.postponeCheck()
				r.check(ctx, v, orphaned)
			}
		}
		maps.DeleteFunc(orphaned, func(v *view, _ bool) bool { return v.replica.Disk.Dropped() })
		select {
		case <-time.After(min(r.options.ResyncPeriod/10, 2*time.Second)):
		case <-ctx.Done():
		}
	}
	return nil
}

func (r *refresher) check(ctx context.Context, v *view, orphaned map[*view]bool) {
	if v.pinned() && (v.abandoned() || !r.worthPinning(v.scope, v.metadata)) {
		v.unpin()
	}
	if u := v.peek(); u.life == awake {
		r.metrics.checks.Inc()
		u.mirror.Verify()
		return
	}
	// Its rights may have lapsed without being taken away. Its readers get until the next check to renew them.
	if !r.options.Grants.Touches(v.scope) {
		if orphaned[v] {
			r.dropUnreadable(v)
		}
		orphaned[v] = true
		return
	}
	delete(orphaned, v)
	stored := v.record()
	if unread := time.Since(stored.UsedAt); stored.Objects == 0 && unread > r.options.ResyncPeriod && !v.held() {
		if unread > 2*r.options.ResyncPeriod && !r.hidesOlder(v) {
			klog.V(2).InfoS("Forgetting an empty view that nobody reads", "scope", v.scope.String())
			r.evictor.drop(mirror.ErrAsleep, unused, v)
		}
		return
	}
	// A view inside one that is further is never read.
	if v.widerAndFurther() != nil || r.options.Grants.For(v.scope) == nil || r.refreshes.left() < leastRefresh || v.borrowAgain(0) {
		return
	}
	if m := v.refresh(0, r.refreshes.left(), true); m != nil {
		r.metrics.checks.Inc()
		m.Await(ctx, func(s *mirror.Status) bool { return s.Follow })
	}
}

// hidesOlder says whether an older view has an object that this empty one knows to be gone.
func (r *refresher) hidesOlder(v *view) bool {
	return slices.ContainsFunc(r.index.overlapping(v.scope, false), func(other *view) bool {
		if other == v || other.record().Objects == 0 || other.rank().compare(v.rank()) >= 0 {
			return false
		}
		seed := other.seedFor(v.scope)
		return seed == nil || len(seed.Objects) > 0
	})
}
