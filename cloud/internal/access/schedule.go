package access

import (
	"cmp"
	"slices"
	"time"
)

const (
	// RBAC's own changes are seen. Its rights are polled because an authorizer before it may start to deny them.
	pollRBACEvery = 30 * time.Second
	standingEvery = time.Hour
	// retryAfter follows a check that had no answer.
	retryAfter = 2 * time.Second
)

// class is which lane checks a right.
type class int

const (
	fromRBAC class = iota
	fromOthers
	forBeingANode
)

func (r *right) class() class {
	switch {
	case r.standing:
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
	if !unanswered || r.answeredAt.IsZero() && !r.standing {
		r.answeredAt = now
	}
	switch {
	case unanswered && r.class() == fromRBAC:
		pause = retryAfter
	case unanswered:
		pause = pollEvery
	case r.standing:
		pause = standingEvery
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
		}
	}
}

// due returns the rights of a class that want a check. Users take turns, so that one with many delays no other.
func (all *rights) due(of class) []*right {
	all.mu.Lock()
	defer all.mu.Unlock()
	var due []*right
	now := time.Now()
	for _, held := range all.held {
		if !held.checking && !held.dueAt.After(now) && len(held.may) > 0 && held.class() == of {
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
}
