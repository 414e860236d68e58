package access

import (
	"context"
	"slices"
	"sync"
	"time"
	"unique"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/cloud/internal/dynamiccontroller"
	"github.com/metarelay/metarelay/cloud/internal/exchange"
	"github.com/metarelay/metarelay/cloud/internal/smallset"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

type rightKey struct {
	user  unique.Handle[string]
	scope protocol.Scope
}

func keyOf(u user, scope *selector.Selector) rightKey {
	return rightKey{unique.Make(string(encode(u))), scope.Scope()}
}

// right is what one user may do in one scope. It is checked once for all its holders, on all nodes.
type right struct {
	// Fixed.
	key   rightKey
	user  user
	scope *selector.Selector
	// node is set if the user is that node, and the scope mayFollowPods.
	node string

	// Under the mutex of rights.
	may      permissions
	holders  smallset.Set[holder]
	standing bool
	// neededAt is when a pod was last seen to need it, and zero if none does.
	neededAt time.Time
	// unchecked says that it was taken on its grant's word, and has had no answer since.
	unchecked  bool
	answeredAt time.Time
	dueAt      time.Time
	checking   bool
}

// rights are those that nodes hold.
type rights struct {
	// Fixed.
	decisions *decisions
	center    *dynamiccontroller.HandlerCenter
	// withdrawn has the rights that were taken on their grants' word, and then found to have changed.
	withdrawn *lru.Cache
	// spare lets a few of those be checked at once. A fleet's are not.
	spare *rate.Limiter

	mu   sync.Mutex
	held map[rightKey]*right
	// quietUntil is a time before which no right of a class is due.
	quietUntil [classes]time.Time
}

func newRights(d *decisions, center *dynamiccontroller.HandlerCenter) *rights {
	return &rights{decisions: d, center: center, withdrawn: lru.New(maxDecisions), spare: rate.NewLimiter(spareRate, spareBurst), held: map[rightKey]*right{}}
}

// hold adds a holder to its user's right in a scope.
func (all *rights) hold(scope *selector.Selector, c *claims, h *holder) error {
	u, enough := c.Caller.User, h.enough
	held := all.join(c, scope, h)
	leave := func() { all.leave(held, h) }
	// A right may have grown without this replica's knowing, if the node was reviewed at another.
	if !enough(all.verbsOf(held)) {
		epoch := all.decisions.epoch.Load()
		answers := all.decisions.decideAll(h.stream.Context(), u, readVerbs, scope)
		all.update(held.key, answers, epoch)
		sure := all.verbsOf(held)
		if possible, err := answers.given(c.FromRBAC).possible(); err != nil && !enough(sure) && enough(append(sure, possible...)) {
			leave()
			return err
		}
	}
	if err := h.hear(held, all.listen(held, h)); err != nil {
		leave()
		return err
	}
	h.stream.OnEnd(leave)
	return nil
}

// join keeps a right in place for a holder, which hears nothing until it listens.
func (all *rights) join(c *claims, scope *selector.Selector, h *holder) *right {
	key := keyOf(c.Caller.User, scope)
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.held[key] == nil {
		all.mu.Unlock()
		fresh := all.newRight(h.stream, c, key, scope)
		all.mu.Lock()
		if all.held[key] == nil {
			all.held[key] = fresh
			all.scheduleFirst(fresh)
			all.expect(fresh)
		}
	}
	held := all.held[key]
	held.holders.Add(h)
	return held
}

// newRight has no verbs yet, unless it is a node's own and the grant's word will do. It may wait to see the node's pods.
func (all *rights) newRight(s *exchange.Stream, c *claims, key rightKey, scope *selector.Selector) *right {
	node := s.Node
	r := &right{key: key, user: c.Caller.User, scope: scope, may: permissions{}}
	if r.user.Name == NodeUser(node).Username && mayFollowPods(scope) {
		r.node = node
	}
	_, withdrawn := all.withdrawn.Get(key)
	if c.Standing == nil || c.Scope != key.scope || withdrawn {
		return r
	}
	r.standing = standing(node, scope)
	if r.node != "" && !r.standing && all.awaitNeed(s.Context(), r) == needed {
		r.neededAt = time.Now()
	}
	if r.standing || r.followsPods() {
		r.may, r.unchecked = permissionsOf(c.Standing), true
	}
	return r
}

// awaitNeed has a fleet that reconnects wait for one list of the pods, in place of a review for each right.
func (all *rights) awaitNeed(ctx context.Context, r *right) need {
	now := needOf(r.node, r.scope, all.center.Peek)
	if now != unseen || all.spare.Allow() {
		return now
	}
	ctx, cancel := context.WithTimeout(ctx, podsWait)
	defer cancel()
	return needOf(r.node, r.scope, func(gvr schema.GroupVersionResource, namespace string) dynamiccontroller.Inspection {
		return all.center.Await(ctx, gvr, namespace)
	})
}

func (all *rights) listen(held *right, h *holder) []string {
	all.mu.Lock()
	defer all.mu.Unlock()
	h.listens = true
	return held.may.verbs()
}

func (all *rights) verbsOf(held *right) []string {
	all.mu.Lock()
	defer all.mu.Unlock()
	return held.may.verbs()
}

func (all *rights) leave(held *right, h *holder) {
	all.mu.Lock()
	defer all.mu.Unlock()
	held.holders.Remove(h)
	all.dropUnheld(held)
}

// dropUnheld keeps a right that was taken on its grant's word until it has been checked. The caller holds mu.
func (all *rights) dropUnheld(held *right) {
	if held.holders.Empty() && !held.unchecked && all.held[held.key] == held {
		delete(all.held, held.key)
	}
}

// update applies answers that were asked for in an epoch of RBAC, and tells the holders if they are news.
func (all *rights) update(key rightKey, answers answers, epoch int64) {
	held, verbs, listeners := all.apply(key, answers, epoch)
	for _, h := range listeners {
		if err := h.hear(held, verbs); err != nil {
			endGrant(h.stream, err)
		}
	}
}

func (all *rights) apply(key rightKey, answers answers, epoch int64) (held *right, verbs []string, listeners []*holder) {
	all.mu.Lock()
	defer all.mu.Unlock()
	held = all.held[key]
	if held == nil {
		return nil, nil, nil
	}
	before, onItsWord := held.may.verbs(), held.atLeisure() && len(held.may) > 0
	held.may = held.may.after(answers, held.scope)
	verbs = held.may.verbs()
	changed := !slices.Equal(before, verbs)
	if onItsWord && (changed || held.may.from(byRBAC)) {
		all.withdrawn.Add(key, true)
		held.standing = false
	}
	held.schedule(answers, epoch != all.decisions.epoch.Load())
	all.expect(held)
	all.dropUnheld(held)
	for h := range held.holders.All {
		if changed && h.listens {
			listeners = append(listeners, h)
		}
	}
	return held, verbs, listeners
}

func (all *rights) allHolders() (holders []*holder) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, held := range all.held {
		holders = slices.AppendSeq(holders, held.holders.All)
	}
	return holders
}

func (all *rights) longestUnanswered() (longest time.Duration) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, held := range all.held {
		if !held.atLeisure() && !held.answeredAt.IsZero() {
			longest = max(longest, time.Since(held.answeredAt))
		}
	}
	return longest
}
