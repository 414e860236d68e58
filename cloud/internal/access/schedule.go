package access

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// RBAC's own changes are seen. Its rights are polled because an authorizer before it may start to deny them.
	pollRBACEvery = 30 * time.Second
	standingEvery = time.Hour
	// The end of a pod is seen. Its node's rights are checked all the same, because another authorizer may start to deny them.
	forPodsEvery = 12 * time.Hour
	// So many rights that are not due are checked, each second and at once.
	spareRate, spareBurst = 0.25, 64
	// podsWait bounds the wait for a first list of the pods.
	podsWait = 2 * time.Minute
	// retryAfter follows a check that had no answer.
	retryAfter = 2 * time.Second
)

// class is which lane checks a right.
type class int

const (
	fromRBAC class = iota
	fromOthers
	forBeingANode
	classes
)

func (r *right) followsPods() bool { return !r.neededAt.IsZero() && !r.may.from(byRBAC) }

// atLeisure says that the right is a node's own, and needs no poll.
func (r *right) atLeisure() bool { return r.standing || r.followsPods() }

func someTimeIn(period time.Duration) time.Duration { return rand.N(period) } //nolint:gosec // jitter

// scheduleFirst spreads the checks of a fleet's rights over their period. It needs mu held.
func (all *rights) scheduleFirst(r *right) {
	switch {
	case !r.unchecked || all.spare.Allow():
	case r.standing:
		r.dueAt = time.Now().Add(someTimeIn(standingEvery))
	default:
		r.dueAt = time.Now().Add(someTimeIn(forPodsEvery))
	}
}

func (r *right) class() class {
	switch {
	case r.atLeisure():
		return forBeingANode
	case r.may.from(byRBAC):
		return fromRBAC
	}
	return fromOthers
}

// schedule sets the next check after some answers. outdated says that RBAC has changed since they were asked for.
func (r *right) schedule(answers answers, outdated bool) {
	now, pause := time.Now(), pollRBACEvery
	unanswered := slices.ContainsFunc(r.may.verbs(), func(verb string) bool { return answers[verb].err != nil })
	if !unanswered || r.answeredAt.IsZero() {
		r.answeredAt = now
	}
	r.unchecked = r.unchecked && unanswered
	switch {
	case unanswered && r.class() == fromRBAC:
		pause = retryAfter
	case unanswered:
		pause = pollEvery
	case r.standing:
		pause = standingEvery
	case r.followsPods():
		pause = forPodsEvery
	case outdated && r.class() == fromRBAC:
		pause = 0
	case r.may.from(byOther):
		pause = pollEvery
	}
	r.dueAt = now.Add(pause)
}

// rbacChanged makes every answer of RBAC's void.
func (all *rights) rbacChanged() {
	all.mu.Lock()
	defer all.mu.Unlock()
	all.decisions.forgetAll()
	now := time.Now()
	for _, held := range all.held {
		if held.class() == fromRBAC && held.dueAt.After(now) {
			held.dueAt = now
			all.expect(held)
		}
	}
}

// expect must follow each change of a right's class or time. It needs mu held.
func (all *rights) expect(r *right) {
	if quietUntil := &all.quietUntil[r.class()]; !r.checking && len(r.may) > 0 && r.dueAt.Before(*quietUntil) {
		*quietUntil = r.dueAt
	}
}

// due returns the rights of a class that want a check. Users take turns, so that one with many delays no other.
func (all *rights) due(of class) []*right {
	all.mu.Lock()
	defer all.mu.Unlock()
	var due []*right
	now := time.Now()
	if now.Before(all.quietUntil[of]) {
		return nil
	}
	horizon := now.Add(pollEvery)
	all.quietUntil[of] = horizon
	for _, held := range all.held {
		if held.dueAt.After(horizon) || held.checking || len(held.may) == 0 || held.class() != of {
			continue
		}
		all.expect(held)
		if !held.dueAt.After(now) {
			due = append(due, held)
		}
	}
	slices.SortFunc(due, func(a, b *right) int { return a.dueAt.Compare(b.dueAt) })
	turns, turnOf := map[string]int{}, make(map[*right]int, len(due))
	for _, held := range due {
		turnOf[held] = turns[held.user.Name]
		turns[held.user.Name]++
	}
	slices.SortStableFunc(due, func(a, b *right) int { return cmp.Compare(turnOf[a], turnOf[b]) })
	return due
}

func (all *rights) setChecking(held *right, checking bool) {
	all.mu.Lock()
	defer all.mu.Unlock()
	held.checking = checking
	all.expect(held)
}
