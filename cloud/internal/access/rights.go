package access

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/utils/lru"

	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/pkg/selector"
)

type rightKey struct {
	user  string
	scope protocol.Scope
}

func keyOf(u user, scope *selector.Selector) rightKey {
	return rightKey{string(encode(u)), scope.Scope()}
}

// right is what one user may do in one scope. It is checked once for all its holders, on all nodes.
type right struct {
	// Fixed.
	key   rightKey
	user  user
	scope *selector.Selector

	// Under the mutex of rights.
	may permissions
	// holders says of each whether it listens yet.
	holders  map[*holder]bool
	standing bool
	// answeredAt is zero for a standing right that was taken on its grant's word.
	answeredAt time.Time
	dueAt      time.Time
	checking   bool
}

// rights are those that nodes hold.
type rights struct {
	// Fixed.
	decisions *decisions
	// withdrawn has the standing rights that were found to have changed.
	withdrawn *lru.Cache

	mu   sync.Mutex
	held map[rightKey]*right
}

func newRights(d *decisions) *rights {
	return &rights{decisions: d, withdrawn: lru.New(maxDecisions), held: map[rightKey]*right{}}
}

// hold adds a holder to its user's right in a scope. enough says whether some verbs are all that it expects.
func (all *rights) hold(scope *selector.Selector, enough func([]string) bool, h *holder) error {
	u := h.claims.Caller.User
	held := all.join(u, scope, h)
	leave := func() { all.leave(held, h) }
	// A right may have grown without this replica's knowing, if the node was reviewed at another.
	if !enough(all.verbsOf(held)) {
		epoch := all.decisions.epoch.Load()
		answers := all.decisions.decideAll(h.stream.Context(), u, readVerbs, scope)
		all.update(held.key, answers, epoch)
		sure := all.verbsOf(held)
		if possible, err := answers.given(h.claims.FromRBAC).possible(); err != nil && !enough(sure) && enough(append(sure, possible...)) {
			leave()
			return err
		}
	}
	if err := h.hear(all.listen(held, h)); err != nil {
		leave()
		return err
	}
	context.AfterFunc(h.stream.Context(), leave)
	return nil
}

// join keeps a right in place for a holder, which hears nothing until it listens.
func (all *rights) join(u user, scope *selector.Selector, h *holder) *right {
	key := keyOf(u, scope)
	_, withdrawn := all.withdrawn.Get(key)
	all.mu.Lock()
	defer all.mu.Unlock()
	held := all.held[key]
	if held == nil {
		held = &right{key: key, user: u, scope: scope, may: permissions{}, holders: map[*holder]bool{}}
		if c := h.claims; c.Standing != nil && c.Scope == key.scope && standing(h.stream.Node, scope) && !withdrawn {
			held.may, held.standing = permissionsOf(c.Standing), true
		}
		all.held[key] = held
	}
	held.holders[h] = false
	return held
}

func (all *rights) listen(held *right, h *holder) []string {
	all.mu.Lock()
	defer all.mu.Unlock()
	held.holders[h] = true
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
	delete(held.holders, h)
	all.dropUnheld(held)
}

// dropUnheld keeps a right that was taken on its grant's word until it has been checked. The caller holds mu.
func (all *rights) dropUnheld(held *right) {
	unchecked := held.standing && held.answeredAt.IsZero()
	if len(held.holders) == 0 && !unchecked && all.held[held.key] == held {
		delete(all.held, held.key)
	}
}

// update applies answers that were asked for in an epoch of RBAC, and tells the holders if they are news.
func (all *rights) update(key rightKey, answers answers, epoch int64) {
	verbs, listeners := all.apply(key, answers, epoch)
	for _, h := range listeners {
		if err := h.hear(verbs); err != nil {
			endGrant(h.stream, err)
		}
	}
}

func (all *rights) apply(key rightKey, answers answers, epoch int64) (verbs []string, listeners []*holder) {
	all.mu.Lock()
	defer all.mu.Unlock()
	held := all.held[key]
	if held == nil {
		return nil, nil
	}
	before := held.may.verbs()
	held.may = held.may.after(answers, held.scope)
	verbs = held.may.verbs()
	changed := !slices.Equal(before, verbs)
	if held.standing && (changed || held.may.from(byRBAC)) {
		all.withdrawn.Add(key, true)
		held.standing = false
	}
	held.schedule(answers, epoch != all.decisions.epoch.Load())
	all.dropUnheld(held)
	for h, listens := range held.holders {
		if changed && listens {
			listeners = append(listeners, h)
		}
	}
	return verbs, listeners
}

func (all *rights) allHolders() (holders []*holder) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, held := range all.held {
		holders = slices.AppendSeq(holders, maps.Keys(held.holders))
	}
	return holders
}

func (all *rights) longestUnanswered() (longest time.Duration) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, held := range all.held {
		if !held.standing && !held.answeredAt.IsZero() {
			longest = max(longest, time.Since(held.answeredAt))
		}
	}
	return longest
}
